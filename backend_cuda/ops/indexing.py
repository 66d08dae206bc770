"""The common forms of indexing by an array. Stock MLX moves one element per thread, and compiles for seconds first."""

from typing import Any

import mlx.core as mx

from backend_cuda.ops import last_row
from backend_cuda.ops.rows import take_rows
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

_LARGEST = 2**31 - 1


def getitem(x: mx.array, key: Any) -> mx.array:
    """Return ``x[key]``."""
    if type(key) is mx.array and (gpu := _target(x, key)):
        return take_rows(x, key, gpu)
    if type(key) is tuple and (row := last_row.read(x, key)) is not None:
        return row
    return stock.getitem(x, key)


def take_along_axis(a: mx.array, /, indices: mx.array, *args: Any, stream: Stream = None, **named: Any) -> mx.array:
    """Take values as ``mx.take_along_axis`` does. Whether ``axis`` has a default, and which, is left to MLX."""
    if stream is None and type(a) is type(indices) is mx.array and len(args) + len(named) == 1 and indices.ndim:
        axis = args[0] if args else named.get("axis")
        along_last = type(axis) is int and axis in (-1, a.ndim - 1) and a.shape[:-1] == indices.shape[:-1]
        if along_last and (gpu := _target(a, indices)):
            return take_rows(a, indices, gpu, a.ndim - 1)
    return stock.take_along_axis(a, indices, *args, stream=stream, **named)


def _target(x: mx.array, indices: mx.array) -> Gpu | None:
    """The kernel has no derivative, so transformations keep MLX's own op."""
    fits = not transforming() and x.ndim and 0 < x.size <= _LARGEST and 0 < indices.size <= _LARGEST
    return device.target() if fits and mx.issubdtype(indices.dtype, mx.integer) else None
