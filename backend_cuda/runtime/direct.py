"""Launch a list of kernels through the driver, at a third of the host's time that MLX's nodes take.

From sm_90 on, each kernel may start while the one before it ends. So every one must call ``follow_earlier_kernels``
before it touches an array that a kernel of the list writes.
"""

import ctypes
import struct
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np

from backend_cuda.runtime import device
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.jit import Image
from backend_cuda.runtime.launch import KernelCall, Placeholder, ceil_div

ALIGNMENT = 256
_FIRST_TO_OVERLAP = 90
_CONFIG = np.dtype(
    [("grid", "u4", 3), ("block", "u4", 3), ("shared", "u4"), ("stream", "u8"), ("attributes", "u8"), ("count", "u4")],
    align=True,
)
"""The driver's ``CUlaunchConfig``."""
_OVERLAP = (ctypes.c_uint32 * 18)(6, 0, 1)
"""A ``CUlaunchAttribute`` that turns on programmatic stream serialization."""
_MAX_DYNAMIC_SHARED_BYTES = 8


class MemoryPlan:
    """Where each array of some calls lies: at an entry of a table of addresses, plus an offset.

    The table has the ``external`` arrays, then a scratch buffer that holds all others, and then zero. In that buffer,
    each array takes over from a dead one of its size.
    """

    def __init__(self, calls: Sequence[KernelCall], external: Sequence[Placeholder]) -> None:
        self.places = {array: (entry, 0) for entry, array in enumerate(external)}
        self.scratch, self.zero, self.scratch_bytes = len(external), len(external) + 1, 0
        last_use = {array: i for i, call in enumerate(calls) for array in (*call.inputs, *call.outputs)}
        dying = defaultdict[int, list[Placeholder]](list)
        unused = defaultdict[int, list[int]](list)
        for i, call in enumerate(calls):
            for array in call.outputs:
                if array in self.places:
                    continue
                if not unused[array.nbytes]:
                    unused[array.nbytes].append(self.scratch_bytes)
                    self.scratch_bytes += ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT
                self.places[array] = self.scratch, unused[array.nbytes].pop()
                dying[last_use[array]].append(array)
            for array in dying.pop(i, ()):
                unused[array.nbytes].append(self.places[array][1])


class LaunchList:
    """The driver reads each launch's arguments from arrays that all calls share, so those take turns."""

    def __init__(self, calls: Sequence[KernelCall], memory: MemoryPlan) -> None:
        arguments, starts = list[tuple[int, int]](), list[int]()
        for call in calls:
            starts.append(len(arguments))
            arguments += [memory.places[array] for array in (*call.inputs, *call.outputs)]
            arguments += [(memory.zero, _bits(scalar)) for scalar in call.scalars]
        self._entries, self._offsets = np.array(arguments, np.int64).T.copy()
        self._arguments = np.zeros_like(self._offsets)
        self._pointers = self._arguments.ctypes.data + 8 * np.arange(len(arguments))
        self._configs = np.array([_config(call, is_first=i == 0) for i, call in enumerate(calls)], _CONFIG)
        self._streams = self._configs["stream"]
        index, config, pointer = device.index(), self._configs.ctypes.data, self._pointers.ctypes.data
        self._launches = [
            (config + i * _CONFIG.itemsize, _load(call.kernel.image, call.shared, index), pointer + 8 * start, None)
            for i, (call, start) in enumerate(zip(calls, starts, strict=True))
        ]
        self._labels = Counter(call.kernel.label for call in calls)
        self._lock = threading.Lock()

    def __call__(self, stream: int, table: np.ndarray) -> None:
        with self._lock:
            np.add(table[self._entries], self._offsets, self._arguments)
            self._streams.fill(stream)
            for status in filter(None, starmap(_launcher(), self._launches)):
                raise RuntimeError(f"[launch] cuLaunchKernelEx failed with status {status}.")
        for label, amount in self._labels.items():
            count("kernels", label, amount)


def _bits(scalar: int | float) -> int:
    return struct.unpack("i", struct.pack("f", scalar))[0] if type(scalar) is float else int(scalar)


def _config(call: KernelCall, is_first: bool) -> tuple[Any, ...]:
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
