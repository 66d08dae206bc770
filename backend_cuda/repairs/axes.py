"""Ops along one axis of an array with more axes than MLX's kernels index. The others are merged around it."""

from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import MAX_AXES, Op, reaches_cuda, rerouting


def reduction(original: Op) -> Op:
    """Repair ``argmax`` or ``argmin``."""
    return _repaired(original, 0, lambda a, axis: original(_merged(a, axis), 1))


def take(original: Op) -> Op:
    return _repaired(original, 1, lambda a, axis, indices: original(_merged(a, axis), mx.array(indices).flatten(), 1))


def take_along_axis(original: Op) -> Op:
    def taken(a: mx.array, axis: int, indices: mx.array) -> mx.array:
        return original(*_merged_alike(axis, a, indices), 1)

    return _repaired(original, 1, taken)


def put_along_axis(original: Op) -> Op:
    def put(a: mx.array, axis: int, indices: mx.array, values: Any) -> mx.array:
        return original(*_merged_alike(axis, a, *mx.broadcast_arrays(indices, mx.array(values))), 1)

    return _repaired(original, 2, put)


def _repaired(original: Op, operands: int, route: Op) -> Op:
    """``route`` takes the array, the axis, and as many ``operands`` as precede the axis in a call."""
    names = (*("indices", "values")[:operands], "axis")

    def along_axis(a: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out = original(a, *args, **kwargs)
        if a.ndim <= MAX_AXES or not (out.size and reaches_cuda(stream := kwargs.get("stream"))):
            return out
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("axis") is None:
            return out
        with rerouting(stream):
            return route(a, given["axis"] % a.ndim, *map(given.get, names[:-1])).reshape(out.shape)

    return along_axis


def _merged(x: mx.array, axis: int) -> mx.array:
    return x.reshape(prod(x.shape[:axis]), x.shape[axis], -1)


def _merged_alike(axis: int, *arrays: mx.array) -> list[mx.array]:
    others = mx.broadcast_shapes(*((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in arrays))
    return [_merged(mx.broadcast_to(x, (*others[:axis], x.shape[axis], *others[axis + 1 :])), axis) for x in arrays]
