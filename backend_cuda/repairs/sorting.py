"""Sorts of no rows or more than a CUDA grid holds, over too many axes, or of rows that lie in another order."""

from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import (
    IS_EARLY,
    MOST_AXES,
    MOST_BLOCKS,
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
        if not (size_of(out) > 1 and reaches_cuda(stream)):
            return out
        with rerouting(stream):
            return in_pieces(partial(original, axis=1), MOST_BLOCKS, as_rows(a, axis)).reshape(out.shape)

    return median


def _along(op: Op, a: mx.array, axis: int | None, stream: Stream, *arguments: int) -> mx.array:
    out = op(a, *arguments, axis, stream=stream)
    if size_of(out) and (axis is None or not out.ndim):
        return out
    shape = shape_of(a)
    fits = size_of(out) and size_of(a) <= MOST_BLOCKS * shape[axis] and len(shape) <= MOST_AXES
    may_misplace = IS_EARLY and len(shape) - shape.count(1) > 2 and not exporting()
    if (fits and not may_misplace) or not reaches_cuda(stream):
        return out
    if fits:  # MLX takes the rows in the order of memory, but writes them in the order of the axes.
        return op(mx.contiguous(a, stream=stream), *arguments, axis, stream=stream)
    with rerouting(stream):
        if not out.size:  # Its kernel would have no blocks.
            return mx.zeros(out.shape, out.dtype)
        x = mx.moveaxis(a, axis, -1)
        rows = in_pieces(lambda piece: op(piece, *arguments), MOST_BLOCKS, x.reshape(-1, x.shape[-1]))
        return mx.moveaxis(rows.reshape(*x.shape[:-1], -1), -1, axis)
