"""Where arrays lie in the GPU's memory, for kernels that take them by address.

MLX spends about a microsecond on each input of a launch, and a model has over a thousand weights. But it moves an
array that the host reads, and offers no way to ask whether it has. So this watches the pointer inside MLX's own record
of each buffer, having checked against a kernel that it found that pointer.
"""

import ctypes
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import native

_BATCH = 256
DATA, OFFSET = 272, 288  # Byte offsets in MLX's ArrayDesc.


def locate(arrays: Sequence[mx.array], gpu: Gpu) -> list[int]:
    """Return each array's address as a kernel sees it."""
    code = kernel("addresses", gpu, OTHERS=", u64" * (_BATCH - 1))
    padded = [*arrays, *[*arrays[:1]] * (-len(arrays) % _BATCH)]
    batches = [padded[start : start + _BATCH] for start in range(0, len(padded), _BATCH)]
    found = [code(batch, [(_BATCH,)], [mx.uint64], blocks=(1,), threads=_BATCH)[0] for batch in batches]
    mx.eval(found)
    return [address for each in found for address in each.tolist()][: len(arrays)]


def records(arrays: Sequence[mx.array]) -> list[tuple[int, int]]:
    """Return where MLX describes each evaluated array's buffer, and the array's offset in that buffer."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # A wrong guess then raises, rather than crashes.

        def read(address: int) -> int:
            memory.seek(address)
            return int.from_bytes(memory.read(8), "little", signed=True)

        descriptions = [read(native(each)) for each in arrays]
        found = [(read(read(each + DATA)), read(each + OFFSET)) for each in descriptions]
        for record, _ in found:
            read(record)
    return found


def reader(places: Sequence[int]) -> Callable[[], bytes]:
    """Return a function that reads the 64-bit words at these addresses of the host, all in one call."""
    start, end = min(places, default=0), max(places, default=-8) + 8
    heap = np.ctypeslib.as_array((ctypes.c_int64 * ((end - start) // 8)).from_address(start))
    cells = (np.array(places, np.int64) - start) // 8
    return lambda: heap.take(cells).tobytes()


class Addresses:
    """The addresses of contiguous arrays, which it keeps alive."""

    def __init__(self, arrays: Sequence[mx.array], gpu: Gpu) -> None:
        self.arrays, self.values = arrays, locate(arrays, gpu)
        self._read: Callable[[], bytes] | None = None
        try:
            places, offsets = np.array(records(arrays), np.int64).reshape(-1, 2).T
        except OSError:
            return
        self._read, self._bases = reader(places.tolist()), (np.array(self.values, np.int64) - offsets).tobytes()

    def hold(self) -> bool:
        """Say whether no array has moved. With an MLX whose records differ, the answer is always no."""
        return self._read is not None and self._read() == self._bases
