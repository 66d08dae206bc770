"""Memory that MLX does not manage, and so never moves: on the GPU, or pinned in the host's RAM."""

import os
import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.runtime import device
from backend_cuda.runtime.backend import BackendError

_SLACK = 64 << 20
"""With less than this to spare, MLX's cache of free buffers may be what stands in an allocation's way."""


def _runtime() -> Any:
    """Return CuPy's binding alone, which loads in a fraction of the time that CuPy takes."""
    from cupy_backends.cuda.api import runtime

    runtime.setDevice(device.index())
    return runtime


def free_on_gpu() -> int:
    """Return the bytes that no process uses."""
    return int(mx.device_info()["free_memory"])


class OnGpu:
    """Bytes at ``address``, of which the first ``zeroed`` start as zeros. Freeing them waits for the GPU."""

    def __init__(self, size: int, zeroed: int, needing: str = "the experts") -> None:
        runtime = _runtime()
        if size + _SLACK > free_on_gpu():
            mx.clear_cache()
            runtime.deviceSynchronize()
        try:
            self.address: int = runtime.malloc(size)
        except runtime.CUDARuntimeError as error:
            cause = f"the GPU has {free_on_gpu() / 1e9:.2f} GB free, and {needing} need {size / 1e9:.2f} GB ({error})"
            raise BackendError("cuda", cause, "lower EDGE0_VRAM_GB, or close other programs") from None
        weakref.finalize(self, _free, self.address, os.getpid()).atexit = False  # type: ignore[misc]
        runtime.memset(self.address, 0, zeroed)
        runtime.deviceSynchronize()

    def head(self, count: int) -> list[int]:
        """Return the first 64-bit words, as they are now."""
        words, runtime = np.empty(count, np.uint64), _runtime()
        runtime.memcpy(words.ctypes.data, self.address, words.nbytes, runtime.memcpyDeviceToHost)
        return words.tolist()

    def write(self, values: np.ndarray) -> None:
        """Copy a contiguous array to the start, and wait until it is there."""
        runtime = _runtime()
        runtime.memcpy(self.address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()


def _free(address: int, process: int) -> None:
    from cupy_backends.cuda.api import runtime

    if os.getpid() == process:  # A forked child has no CUDA context.
        runtime.deviceSynchronize()
        runtime.free(address)


def pinned(size: int) -> np.ndarray:
    """Return bytes that kernels can read at the same address."""
    from cupy import cuda

    _runtime()
    try:
        memory = cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable | cuda.runtime.hostAllocMapped)
    except cuda.runtime.CUDARuntimeError as error:
        cause = f"the system refused to pin {size / 1e9:.2f} GB of RAM for the experts ({error})"
        raise BackendError("cuda", cause, "set EDGE0_HOST_GB lower, so that more stay on disk") from None
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)
