"""Read MLX's own record of an array: where it lies, whether it is contiguous, and whether anything shares it.

MLX has no function for these. Check :func:`are_readable` first.
"""

from functools import cache

import mlx.core as mx

from backend_cuda.runtime import addresses
from backend_cuda.runtime.tracing import native, record_of, words

# Indices of 8-byte words.
_DATA, _OFFSET, _FLAGS = addresses.DATA // 8, addresses.OFFSET // 8, 38  # In MLX's ArrayDesc.
_CONTROL_BLOCK, _COUNTS = 1, 1  # In libstdc++'s shared_ptr, and in that block.
_ROW_CONTIGUOUS = 0b10
_USE_COUNT = 0xFFFFFFFF


@cache
def are_readable() -> bool:
    """Say whether this MLX lays its records out as expected."""
    matrix = mx.array([[1, 2], [3, 4]])
    try:
        addresses.records([matrix])
    except OSError:
        return False
    return is_unshared(matrix) and address_of(matrix) is not None and not is_unshared(matrix.__copy__())


def address_of(array: mx.array) -> int | None:
    """Return where an array that is queued or computed lies, if its rows are contiguous. The host's reads move it."""
    record = record_of(array) >> 3
    if not words[record + _FLAGS] & _ROW_CONTIGUOUS:
        return None
    buffer = words[words[record + _DATA] >> 3]
    return int(words[buffer >> 3] + words[record + _OFFSET]) if buffer else 0


def is_unshared(array: mx.array) -> bool:
    """Say whether no other array of MLX's, no graph and no queued kernel uses a computed array or its buffer.

    MLX asks the same before it lets an op write into its input.
    """
    handle = native(array) >> 3
    pointers = handle, (words[handle] >> 3) + _DATA
    return all(words[(words[each + _CONTROL_BLOCK] >> 3) + _COUNTS] & _USE_COUNT == 1 for each in pointers)
