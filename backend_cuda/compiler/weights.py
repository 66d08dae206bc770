"""Get weights ready for kernels, which read them row by row from a 16-byte boundary. None is copied twice."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import psutil

from backend_cuda.compiler import streaming
from backend_cuda.ops.rows import can_recut, copy_rows, recut
from backend_cuda.runtime import addresses, device, memory, stock
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import is_computed, record_of, transforming

_TABLE_BYTES = 1 << 20
_LOADABLE = 0.75
"""Of the free memory. Making weights takes more than holding them."""


def unview(arrays: Sequence[Any]) -> None:
    """Give each matrix that is a transposed or sliced view its own rows, so that what it viewed can be freed.

    The arrays keep their identity and values, and lazy ones stay lazy. Doing this at load, not at a compile, has every
    prompt meet the same layout, and so round the same way. A lazy slice of whole rows stays a view.
    """
    matrices = {id(x): x for x in arrays if isinstance(x, mx.array) and x.ndim > 1 and x.dtype != mx.float64}
    if not transforming():
        computed = []
        for matrix in matrices.values():
            if is_computed(matrix):
                stock.setitem(matrix, ..., mx.contiguous(matrix))
                computed.append(matrix)
            elif can_recut(matrix):
                stock.setitem(matrix, ..., recut(matrix))
        stock.eval(computed)


def _lazy(arrays: Sequence[Any]) -> list[mx.array]:
    """Return the weights that have yet to be loaded. Experts that stream never are."""
    lazy = (x for x in arrays if isinstance(x, mx.array) and not is_computed(x))
    return [x for x in lazy if not streaming.source.is_streamed(x)]


def _lazy_bytes(arrays: Sequence[Any]) -> int:
    return sum(x.nbytes for x in _lazy(arrays))


def load_if_small(arrays: Sequence[Any]) -> bool:
    """Evaluate the lazy ones if they are no more than RoPE's tables, and say whether none is left."""
    if 0 < _lazy_bytes(arrays) <= _TABLE_BYTES:
        with suppress(RuntimeError):  # Another thread made one, which the call need not use.
            mx.eval(_lazy(arrays))
    return not _lazy(arrays)


def can_load(arrays: Sequence[Any]) -> bool:
    """Say whether the lazy ones fit in memory. A program that only looks at shapes may build a model that does not."""
    if not (needed := _lazy_bytes(arrays)):
        return True
    free = memory.free_on_gpu() if device.target() else psutil.virtual_memory().available
    return bool(needed <= _LOADABLE * (free + mx.get_cache_memory()))


@dataclass
class Rows:
    """A weight as kernels read it. ``source`` is kept so that nothing else takes its place among the keys."""

    source: mx.array
    array: mx.array


_shared = WeakValueDictionary[tuple[int, bool], Rows]()


def lay_out(weights: Sequence[tuple[mx.array, bool]], gpu: Gpu) -> list[Rows]:
    """Take each weight with whether it is read transposed. Programs that hold the results share the copies.

    Each trace has new Python arrays, so a weight is known by the address of MLX's own record of it.
    """
    keys = [(record_of(x), transposed) for x, transposed in weights]
    found = {key: rows for key in keys if (rows := _shared.get(key))}
    new = {
        key: Rows(x, mx.contiguous(x.T if transposed else x))
        for key, (x, transposed) in zip(keys, weights, strict=True)
        if key not in found
    }
    mx.eval(arrays := [rows.array for rows in new.values()])
    for rows, address in zip(new.values(), addresses.locate(arrays, gpu), strict=True):
        if address % 16:
            rows.array = copy_rows(rows.array, gpu)
    mx.eval([rows.array for rows in new.values()])
    _shared.update(new)
    return list(map((found | new).__getitem__, keys))
