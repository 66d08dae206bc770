"""Views that start off a 16-byte boundary, which cuBLAS, cuFFT and CUTLASS refuse or fault on.

Where an array starts is unknown until it is evaluated, and passes from an op's input to its result. So the ops that
make such a view copy it.
"""

from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting, shape_of, size_of
from backend_cuda.runtime.device import Stream

_ALIGNMENT = 16


def getitem(original: Op) -> Op:
    def __getitem__(x: mx.array, key: Any) -> mx.array:
        out, last = original(x, key), key[-1] if type(key) is tuple and key else key
        if type(last) is mx.array or size_of(out) < 2:
            return out
        shape = shape_of(x)
        whole_rows = not last.start if type(last) is slice else key is last and len(shape) > 1
        if whole_rows and not shape[-1] * x.itemsize % _ALIGNMENT:
            return out
        return _aligned(out, _start(shape, key if type(key) is tuple else (key,)), None)

    return __getitem__


def split(original: Op) -> Op:
    def split(a: mx.array, /, indices_or_sections: Any, axis: int = 0, *, stream: Stream = None) -> list[mx.array]:
        parts, start, stride = original(a, indices_or_sections, axis, stream=stream), 0, 1
        if axis != -1:
            stride = prod(shape_of(a)[axis:][1:])
        for i in range(1, len(parts)):
            start += shape_of(parts[i - 1])[axis] * stride
            parts[i] = _aligned(parts[i], start, stream)
        return parts

    return split


def as_strided(original: Op) -> Op:
    def as_strided(
        a: mx.array, /, shape: Any = None, strides: Any = None, offset: int = 0, *, stream: Stream = None
    ) -> mx.array:
        out = original(a, shape, strides, offset, stream=stream)
        if not _is_misaligned(out, offset, stream):
            return out
        with rerouting(stream):  # The view may overlap itself, and be far larger than what it reads.
            return original(a.flatten()[offset:], out.shape if shape is None else shape, strides)

    return as_strided


def _start(shape: tuple[int, ...], key: tuple[Any, ...]) -> int:
    """Return the place of the first element, or 0 if the result's elements are not adjacent in the same buffer."""
    indices = [each for each in key if each is not None]
    start, axis, adjacent = 0, 0, True
    for index in indices:
        if index is ...:
            skipped = len(shape) - len(indices) + 1
            start, axis = start * prod(shape[axis : axis + skipped]), axis + skipped
            continue
        if type(index) is slice:
            first, _, step = index.indices(shape[axis])
            adjacent = step == 1
        elif isinstance(index, mx.array | list):
            return 0
        else:
            first, adjacent = index % shape[axis], False
        start, axis = start * shape[axis] + first, axis + 1
        if axis == len(shape) and not adjacent:
            return 0
    return start * prod(shape[axis:])


def _is_misaligned(view: mx.array, start: int, stream: Stream) -> bool:
    is_odd = start * view.itemsize % _ALIGNMENT and size_of(view) > 1
    return bool(is_odd and mx.issubdtype(view.dtype, mx.inexact) and reaches_cuda(stream))


def _aligned(view: mx.array, start: int, stream: Stream) -> mx.array:
    if not _is_misaligned(view, start, stream):
        return view
    with rerouting(stream):  # mx.contiguous would keep a view that fills most of its buffer.
        return mx.concatenate([view, mx.zeros((0, *view.shape[1:]), view.dtype)])
