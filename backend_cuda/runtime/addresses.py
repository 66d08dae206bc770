"""Where arrays lie in the GPU's memory, for kernels that take them by address.

MLX spends about a microsecond on each input of a launch, and a model has over a thousand weights. But it moves an
array that the host reads, and offers no way to ask whether it has. So this watches the pointer inside MLX's own record
of each buffer, having checked against a kernel that it found that pointer.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import mlx.core as mx
import numpy as np

from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import is_computed, native, record_of

_BATCH = 256
_DATA, _OFFSET, _FLAGS = 272, 288, 304  # Byte offsets in MLX's ArrayDesc.
_CONTIGUITY = 0b11
_CONTROL_BLOCK, _USE_COUNT = 8, 8  # In libstdc++'s shared_ptr, and in that block.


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
        found = [(read(read(each + _DATA)), read(each + _OFFSET)) for each in descriptions]
        for record, _ in found:
            read(record)
    return found


def address_of(array: mx.array) -> int:
    """Return where a queued array lies, if MLX's records are as :func:`records` finds them."""
    description = record_of(array)
    return _word(_word(_word(description + _DATA))) + _word(description + _OFFSET)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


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


def fingerprint(array: mx.array) -> tuple[int, int] | None:
    """Return a computed array's address and whether it is contiguous. The first changes when the host reads it."""
    if not (_counts_users() and is_computed(array)):
        return None
    return address_of(array), _word(record_of(array) + _FLAGS) & _CONTIGUITY


def is_unshared(array: mx.array) -> bool:
    """Say whether no other array of MLX's, no graph and no queued kernel uses this one or its buffer.

    MLX asks the same before it lets an op write into its input. The array must have a :func:`fingerprint`.
    """
    return _users(array) == (1, 1)


def _users(array: mx.array) -> tuple[int, ...]:
    """Return the counts of the two shared pointers that lead from an array to its buffer."""
    blocks = _word(native(array) + _CONTROL_BLOCK), _word(record_of(array) + _DATA + _CONTROL_BLOCK)
    return tuple(ctypes.c_int32.from_address(block + _USE_COUNT).value for block in blocks)


@cache
def _counts_users() -> bool:
    """Say whether this MLX keeps those counts where we look for them."""
    array = mx.array([1, 2])
    try:
        records([array])
    except OSError:
        return False
    alone, copy = _users(array), array.__copy__()
    return alone == (1, 1) and _users(copy) == (2, 1)
