"""Run the real kernel sources on the CPU, so that CI can test their logic.

g++ compiles each kernel against cuda.h and ptx.h. Launches are eager, so they cannot be traced by mx.compile. Each
buffer ends at a protected page, outputs start as NaN, and a misaligned access aborts. It says nothing about PTX,
memory ordering or speed.
"""

import ctypes
import hashlib
import math
import mmap
import platform
import subprocess
import tempfile
import weakref
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

import backend_cuda
from backend_cuda.runtime import backend, device, direct, jit, launch, memory, mlx_stream
from backend_cuda.runtime import cache as disk
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import is_computed

HERE = Path(__file__).parent
_MEGAKERNEL = "emulated_megakernel_"
HOPPER, TURING = Gpu(90, 2, 227 * 1024), Gpu(75, 2, 64 * 1024)
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE -fsanitize=alignment"
FLAGS += " -fno-sanitize-recover" + (" -mf16c -mfma -ffp-contract=off" if platform.machine() == "x86_64" else "")
ENTRY = """
extern "C" int arity() { return emulator::arity(KERNEL); }
extern "C" int launch(void** values, const dim3* sizes, unsigned shared) {
  return emulator::LAUNCH([] { emulator::call(KERNEL); }, values, sizes, shared);
}
"""
_libraries, _homes = {}, {}
_libc = ctypes.CDLL(None)


def _build(label, source, arch, ptx=False):
    twin = f'#include "scalars.cuh"\n{(HERE / "ptx.h").read_text()}'
    text = f"#define __CUDA_ARCH__ {arch}0\n{(HERE / 'cuda.h').read_text()}"
    text += (HERE / "lanes.h").read_text() * ("metal/prelude.cuh" in source)
    is_megakernel = '#include "megakernel/' in source
    text += (HERE / "overtaking.h").read_text() * is_megakernel
    text += jit.expand(twin + source, skip=("ptx.cuh",))
    text += ENTRY.replace("LAUNCH", "launch_overtaking" if is_megakernel else "launch")
    name = (_MEGAKERNEL if is_megakernel else "emulated_") + hashlib.sha256((FLAGS + text).encode()).hexdigest()[:32]
    if name not in _libraries:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, name)

            def compile_it():
                command = ["g++", *FLAGS.split(), "-x", "c++", "-", "-o", library]
                result = subprocess.run(command, input=text, text=True, capture_output=True)
                if result.returncode:
                    raise jit.CompileError(f"[{label}] {result.stderr}")
                return library.read_bytes()

            library.write_bytes(disk.fetch(name, compile_it))
            _libraries[name] = ctypes.CDLL(str(library))
    return jit.Image(name, b"")


def _fenced(size, offset=0):
    """Return bytes that start ``offset`` past a 16-byte boundary, and end within 16 bytes of a protected page."""
    pages = -(-(size + 32) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0)
    memory[:pages] = 0xFF
    start = (pages - size - offset) // 16 * 16 + offset
    return memory[start : start + size]


def _home(array, size, offset):
    """Return the array's fenced bytes. They last as long as it does, because a kernel may note their address."""
    key = id(array), size, offset
    if key not in _homes:
        _homes[key] = _fenced(size, offset)
        weakref.finalize(array, _homes.pop, key)
    return _homes[key]


class _OnGpu:
    def __init__(self, size, zeroed, needing=None):
        self._bytes = _fenced(size)
        self._bytes[:zeroed], self.address = 0, self._bytes.ctypes.data

    def head(self, count):
        return self._bytes[: 8 * count].view(np.uint64).tolist()

    def write(self, values):
        self._bytes[: values.nbytes] = values.view(np.uint8)


def _bytes(array):
    """Return the array's own memory if it is contiguous."""
    bits = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    values = np.array(bits, copy=False)
    if not values.flags.c_contiguous:
        values = np.array(mx.array(np.ascontiguousarray(values)), copy=False)
    return values.reshape(-1).view(np.uint8)


@contextmanager
def _resident(inputs, outputs, filled=False):
    """Yield the addresses of fenced copies of the arrays, and then copy back what has changed."""
    originals = [_bytes(each) for each in (*inputs, *outputs)]
    origin = _bytes(mx.zeros(64)).ctypes.data  # Fresh arrays are aligned on the GPU, but follow a header here.
    pairs = zip((*inputs, *outputs), originals, strict=True)
    copies = [_home(array, each.size, (each.ctypes.data - origin) % 16) for array, each in pairs]
    for i, (copy, original) in enumerate(zip(copies, originals, strict=True)):
        if i < len(inputs) or filled:
            copy[:] = original
    yield [each.ctypes.data for each in copies]
    before = [each.copy() for each in originals]  # One array may be passed twice, and written through either.
    for copy, original, old in zip(copies, originals, before, strict=True):
        if not np.array_equal(copy, old):
            original[:] = copy


def _run(library, pointers, blocks, threads, shared):
    assert max(blocks[1:]) < 65536
    status = library.launch(pointers, (ctypes.c_uint * 6)(*blocks, *threads), shared)
    assert not status, ("deadlock", "shared memory overrun")[status - 1]


def _launch(gpu, turns, *, name, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup, **options):
    shared, fill = options.get("shared_memory", 0), options.get("init_value")
    assert shared <= gpu.shared_bytes and 0 < min(grid) <= max(grid) < 2**31
    outputs = [
        mx.full(shape, mx.array(fill or 0, dtype)) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
    ]
    blocks = [math.ceil(total / each) for total, each in zip(grid, threadgroup, strict=True)]
    with _resident(inputs, outputs, filled=fill is not None) as addresses:
        values = list(map(ctypes.c_void_p, addresses))
        values += [{float: ctypes.c_float, bool: ctypes.c_bool, int: ctypes.c_int}[type(x)](x) for x in scalars]
        assert _libraries[name].arity() in (0, len(values))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _run(_libraries[name], pointers, blocks, list(map(min, threadgroup, grid)), shared)
    return _in_turn(outputs, turns) if name.startswith(_MEGAKERNEL) else outputs


def _in_turn(outputs, turns):
    """Check that a GPU would have run the last megakernel before this one, and return outputs that are lazy as there.

    This one's inputs have been evaluated, so the last is computed if they depend on it or if it was queued.
    """
    mx.synchronize()
    last = turns.pop()() if turns else None  # A launch that was dropped never runs.
    assert last is None or is_computed(last), "a megakernel may overtake the one before it"
    outputs = mx.depends(outputs, mx.array(0))
    turns.append(weakref.ref(outputs[0]))
    return outputs


class _Loan:
    stream = 0

    def __init__(self, gpu):
        self._stack, self._outputs = ExitStack(), []

    def prepare(self, inputs, shapes, dtypes):
        self._outputs += (outputs := list(map(mx.zeros, shapes, dtypes)))
        return self._stack.enter_context(_resident(inputs, outputs))

    def end(self):
        self._stack.close()
        return [*self._outputs, mx.array(0)]


def _launch_directly(config, name, pointers, _extra):
    sizes = (ctypes.c_uint * 7).from_address(config)
    _run(_libraries[name], ctypes.c_void_p(pointers), sizes[:3], sizes[3:6], sizes[6])


@contextmanager
def emulating(gpu=HOPPER):
    """Run the cuda backend's code on MLX's CPU device."""
    backend_cuda.activate("cpu")
    emulated = _marked(gpu)
    with ExitStack() as stack:
        stack.callback(backend_cuda.deactivate)
        for owner, name, value in (
            (backend, "active", "cuda"),
            (device, "target", lambda stream=None: emulated if stream is None else None),
            (direct, "_launcher", lambda: _launch_directly),
            (direct, "_load", lambda image, shared, index: image.entry),
            (jit, "build", _build),
            (launch, "MAX_KEPT", 0),
            (memory, "OnGpu", _OnGpu),
            (memory, "pinned", _fenced),
            (memory, "free_on_gpu", lambda: 80 * 10**9),
            (mlx_stream, "Loan", _Loan),
            (mlx_stream, "can_borrow", lambda gpu: True),
            (mx.fast, "precompiled_cuda_kernel", partial(_launch, gpu, [])),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


@cache
def _marked(gpu):
    """Differ from every real GPU, so that neither finds the other's kernels in a cache."""
    return Gpu(gpu.arch, gpu.processors, gpu.shared_bytes - 1)
