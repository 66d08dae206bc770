"""Memory that MLX does not manage, and so never moves: on the GPU, or pinned in the host's RAM."""

from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.runtime import device
from backend_cuda.runtime.backend import BackendError


def _cuda() -> Any:
    from cupy import cuda

    cuda.Device(device.index()).use()
    return cuda


def free_on_gpu() -> int:
    """Return the bytes that no process uses."""
    return int(mx.device_info()["free_memory"])


class OnGpu:
    """Bytes at ``address``, of which the first ``zeroed`` start as zeros. Freeing them waits for the GPU."""

    def __init__(self, size: int, zeroed: int) -> None:
        cuda = _cuda()
        try:
            self._memory = cuda.Memory(size)
        except cuda.runtime.CUDARuntimeError as error:
            cause = f"the GPU has {free_on_gpu() / 1e9:.2f} GB free, and the experts need {size / 1e9:.2f} GB ({error})"
            raise BackendError("cuda", cause, "lower EDGE0_VRAM_GB, or close other programs") from None
        self.address: int = self._memory.ptr
        cuda.runtime.memset(self.address, 0, zeroed)
        cuda.runtime.deviceSynchronize()

    def head(self, count: int) -> list[int]:
        """Return the first 64-bit words, as they are now."""
        words, runtime = np.empty(count, np.uint64), _cuda().runtime
        runtime.memcpy(words.ctypes.data, self.address, words.nbytes, runtime.memcpyDeviceToHost)
        return words.tolist()


def pinned(size: int) -> np.ndarray:
    """Return bytes that kernels can read at the same address."""
    cuda = _cuda()
    try:
        memory = cuda.PinnedMemory(size, cuda.runtime.hostAllocPortable | cuda.runtime.hostAllocMapped)
    except cuda.runtime.CUDARuntimeError as error:
        cause = f"the system refused to pin {size / 1e9:.2f} GB of RAM for the experts ({error})"
        raise BackendError("cuda", cause, "set EDGE0_HOST_GB lower, so that more stay on disk") from None
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)
