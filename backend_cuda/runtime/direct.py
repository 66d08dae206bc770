"""Launch a list of kernels through the driver, at a quarter of the host's time that MLX's nodes take.

From sm_90 on, each kernel may start while the one before it ends. So every one must call ``follow_earlier_kernels``
before it touches an array that a kernel of the list writes.
"""

import ctypes
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from backend_cuda.runtime import device
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.jit import Image
from backend_cuda.runtime.launch import Call, Placeholder, ceil_div

_ALIGNMENT = 256
_FIRST_TO_OVERLAP = 90
_CONFIG = np.dtype(
    [("grid", "u4", 3), ("block", "u4", 3), ("shared", "u4"), ("stream", "u8"), ("attributes", "u8"), ("count", "u4")],
    align=True,
)
"""The driver's ``CUlaunchConfig``."""
_OVERLAP = (ctypes.c_uint32 * 18)(6, 0, 1)
"""A ``CUlaunchAttribute`` that turns on programmatic stream serialization."""
_MAX_DYNAMIC_SHARED_BYTES = 8


class LaunchList:
    """``external`` are the arrays that the caller gives addresses for. All others lie in one scratch buffer."""

    def __init__(self, calls: Sequence[Call], external: Sequence[Placeholder]) -> None:
        numbers = {array: i for i, array in enumerate(external)}
        offsets, self.scratch_bytes = _lay_out(calls, numbers)
        scratch, nothing = len(external), len(external) + 1
        bases, words, self._starts = list[int](), list[int](), list[int]()
        """Each argument is a word plus one of the addresses."""
        for call in calls:
            self._starts.append(8 * len(words))
            for array in (*call.inputs, *call.outputs):
                bases.append(numbers.get(array, scratch))
                words.append(offsets.get(array, 0))
            bases += [nothing] * len(call.scalars)
            words += map(_bits, call.scalars)
        self._bases, self._words = np.array(bases), np.array(words, np.int64)
        self._configs = np.array([_config(call, is_first=i == 0) for i, call in enumerate(calls)], _CONFIG)
        index = device.index()
        self._functions = [_load(call.kernel.image, call.shared, index) for call in calls]
        self._labels = Counter(call.kernel.label for call in calls)

    def __call__(self, stream: int, addresses: Sequence[int]) -> None:
        """Take the addresses of the external arrays, and then of the scratch buffer."""
        arguments = np.array([*addresses, 0], np.int64)[self._bases] + self._words
        pointers = arguments.ctypes.data + 8 * np.arange(len(arguments))
        configs = self._configs.copy()
        configs["stream"] = stream
        launch, config, first_pointer = _launcher(), configs.ctypes.data, pointers.ctypes.data
        for function, start in zip(self._functions, self._starts, strict=True):
            if status := launch(config, function, first_pointer + start, None):
                raise RuntimeError(f"[launch] cuLaunchKernelEx failed with status {status}.")
            config += _CONFIG.itemsize
        for label, amount in self._labels.items():
            count("kernels", label, amount)


def _lay_out(calls: Sequence[Call], external: dict[Placeholder, int]) -> tuple[dict[Placeholder, int], int]:
    """Return the other arrays' offsets and the bytes for all. Each takes over from a dead one of its size."""
    last_use = {array: i for i, call in enumerate(calls) for array in (*call.inputs, *call.outputs)}
    dying = defaultdict[int, list[Placeholder]](list)
    unused = defaultdict[int, list[int]](list)
    offsets, end = {}, 0
    for i, call in enumerate(calls):
        for array in call.outputs:
            if array in external:
                continue
            if not unused[array.nbytes]:
                unused[array.nbytes].append(end)
                end += ceil_div(array.nbytes, _ALIGNMENT) * _ALIGNMENT
            offsets[array] = unused[array.nbytes].pop()
            dying[last_use[array]].append(array)
        for array in dying.pop(i, ()):
            unused[array.nbytes].append(offsets[array])
    return offsets, end


def _bits(scalar: int | float) -> int:
    return struct.unpack("i", struct.pack("f", scalar))[0] if type(scalar) is float else int(scalar)


def _config(call: Call, is_first: bool) -> tuple[Any, ...]:
    """The first kernel waits for all earlier work, so each may read what was there before the list at once."""
    overlaps = not is_first and call.kernel.gpu.arch >= _FIRST_TO_OVERLAP
    return (*call.blocks, 1, 1)[:3], (call.threads, 1, 1), call.shared, 0, ctypes.addressof(_OVERLAP), overlaps


@cache
def _load(image: Image, shared: int, index: int) -> int:
    """Return the kernel's handle on a device. It stays loaded for good, as MLX's do."""
    from cupy_backends.cuda.api import driver, runtime

    runtime.setDevice(index)
    function: int = driver.moduleGetFunction(driver.moduleLoadData(image.code), image.entry)
    driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared)
    return function


@cache
def _launcher() -> Any:
    """CuPy has no binding for it."""
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
    launch.argtypes = [ctypes.c_void_p] * 4
    return launch
