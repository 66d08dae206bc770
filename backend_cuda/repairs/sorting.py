"""Sorts of no rows or more than a CUDA grid holds, over too many axes, or of rows that lie in another order."""

import threading
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import (
    IS_EARLY,
    MAX_AXES,
    MAX_BLOCKS,
    Op,
    as_rows,
    in_pieces,
    reaches_cuda,
    rerouting,
    shape_of,
    size_of,
)
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.exporting import exporting


class _Mapping(threading.local):
    depth = 0


_mapping = _Mapping()


def vmap(original: Op) -> Op:
    """Note when ``mx.vmap`` hides an axis, whose rows a sort will also take."""

    def vmap(fun: Op, *args: Any, **kwargs: Any) -> Any:
        def traced(*arguments: Any) -> Any:
            _mapping.depth += 1
            try:
                return fun(*arguments)
            finally:
                _mapping.depth -= 1

        return original(traced if callable(fun) else fun, *args, **kwargs)

    return vmap


def sort(original: Op) -> Op:
    """Repair ``sort`` or ``argsort``."""

    def sort(a: mx.array, /, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
        return _along(original, a, axis, stream)

    return sort


def partition(original: Op) -> Op:
    """Repair ``partition`` or ``argpartition``."""

    def partition(a: mx.array, /, kth: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
        return _along(original, a, axis, stream, kth)

    return partition


def topk(original: Op) -> Op:
    def topk(a: mx.array, /, k: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
        return _along(original, a, axis, stream, k)

    return topk


def median(original: Op) -> Op:
    def median(a: mx.array, /, axis: Any = None, keepdims: bool = False, *, stream: Stream = None) -> mx.array:
        out = original(a, axis, keepdims, stream=stream)
        if not (size_of(out) and reaches_cuda(stream)):
            return out
        with rerouting(stream):
            return _by_rows(partial(original, axis=1), as_rows(a, axis)).reshape(out.shape)

    return median


def _along(op: Op, a: mx.array, axis: int | None, stream: Stream, *arguments: int) -> mx.array:
    out, shape = op(a, *arguments, axis, stream=stream), shape_of(a)
    most = size_of(a) if axis is None or not shape else MAX_BLOCKS * shape[axis]
    fits = size_of(out) and size_of(a) <= most and len(shape) <= MAX_AXES and not _mapping.depth
    may_misplace = IS_EARLY and len(shape) - shape.count(1) > 2 and not exporting()
    if (fits and not may_misplace) or not (shape and reaches_cuda(stream)):
        return out
    if fits:  # MLX takes the rows in the order of memory, but writes them in the order of the axes.
        return op(mx.contiguous(a, stream=stream), *arguments, axis, stream=stream)
    with rerouting(stream):
        if not out.size:  # Its kernel would have no blocks.
            return mx.zeros(out.shape, out.dtype)
        x, axis = (a.flatten(), 0) if axis is None else (mx.moveaxis(a, axis, -1), axis)
        return mx.moveaxis(_by_rows(lambda rows: op(rows, *arguments), x), -1, axis)


def _by_rows(op: Op, x: mx.array) -> mx.array:
    """Apply an op on a matrix's rows to the last axis."""

    def apply(x: mx.array) -> mx.array:
        return in_pieces(op, MAX_BLOCKS, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    if not _mapping.depth or exporting():
        return apply(x)
    mapped = mx.custom_function(apply)
    mapped.vmap(lambda batch, axis: (_by_rows(op, mx.moveaxis(batch, axis, 0)), 0))
    return mapped(x)
