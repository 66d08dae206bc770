"""Views that do not start where their buffer does.

cuBLAS, cuFFT and CUTLASS refuse or fault on rows that start off a 16-byte boundary. One-query attention reads a window
of a KV cache as if it began at the first slot. Where an array starts is unknown until it is evaluated, and passes from
an op's input to its result, so the ops that make such a view copy it.
"""

from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Notes, Op, fresh, reaches_cuda, rerouting, shape_of, size_of
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Shape

CACHE_STEP = 256
"""MLX takes this many keys or more for the start of a cache, if their buffer has room for a multiple of it."""
_ALIGNMENT, _WIDEST_HEAD = 16, 256

capacities = Notes()
"""The rows of the array that each likely cache was cut from."""


def getitem(original: Op) -> Op:
    def __getitem__(x: mx.array, key: Any) -> mx.array:
        out, keys = original(x, key), key if type(key) is tuple else (key,)
        if type(key) is mx.array or not ((before := shape_of(x)) and (after := shape_of(out))):
            return out
        if before[-1] != after[-1] or after[-1] * x.itemsize % _ALIGNMENT:
            if type(last := keys[-1] if keys else None) is slice and type(first := last.start or 0) is int:
                is_aligned = not (first * x.itemsize | before[-1] * x.itemsize) % _ALIGNMENT
                if is_aligned and before[-1] != after[-1]:  # A part of each row, such as RoPE's halves.
                    return out
            return _placed(out, before, _start(before, keys), None)
        if len(after) > 2 and after[-2] >= CACHE_STEP and len(before) > 2:
            for each in keys:
                if type(each) is slice and (each.start or each.step):
                    return _placed(out, before, _start(before, keys), None)
            capacities.put(out, before[-2])
        return out

    return __getitem__


def split(original: Op) -> Op:
    def split(a: mx.array, /, indices_or_sections: Any, axis: int = 0, *, stream: Stream = None) -> list[mx.array]:
        parts, shape, start = original(a, indices_or_sections, axis, stream=stream), shape_of(a), 0
        if len(shape) < 3 or shape[-2] < CACHE_STEP:
            size = a.itemsize
            if not any([shape_of(part)[-1] * size % _ALIGNMENT for part in parts]):
                return parts
        stride = prod(shape[axis:][1:])
        for i, part in enumerate(parts):
            parts[i] = _placed(part, shape, start, stream)
            start += shape_of(part)[axis] * stride
        return parts

    return split


def flip(original: Op) -> Op:
    def flip(a: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out, stream = original(a, *args, **kwargs), kwargs.get("stream")
        if not (_is_window(out, shape_of(a)) and reaches_cuda(stream)):
            return out
        with rerouting(stream):
            return fresh(out)

    return flip


def as_strided(original: Op) -> Op:
    def as_strided(
        a: mx.array, /, shape: Any = None, strides: Any = None, offset: int = 0, *, stream: Stream = None
    ) -> mx.array:
        out = original(a, shape, strides, offset, stream=stream)
        is_odd = offset * a.itemsize % _ALIGNMENT and mx.issubdtype(a.dtype, mx.inexact)
        reads_back = strides is not None and min(strides, default=0) < 0
        if reads_back or not ((is_odd or (offset and _is_window(out, shape_of(out)))) and reaches_cuda(stream)):
            return out
        with rerouting(stream):  # The view may overlap itself, and be far larger than what it reads.
            return original(fresh(original(a, (a.size - offset,), (1,), offset)), out.shape, strides)

    return as_strided


def slice_at(original: Op) -> Op:
    """Repair ``mx.slice``, which reads its indices as adjacent, and may write a 64-bit offset over them."""

    def slice_at(a: mx.array, start_indices: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return original(a, _indices(start_indices, kwargs.get("stream")), *args, **kwargs)

    return slice_at


def slice_update(original: Op) -> Op:
    def slice_update(a: mx.array, update: mx.array, start_indices: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return original(a, update, _indices(start_indices, kwargs.get("stream")), *args, **kwargs)

    return slice_update


def _indices(indices: mx.array, stream: Stream) -> mx.array:
    if type(indices) is not mx.array or size_of(indices) < 2 or not reaches_cuda(stream):
        return indices
    with rerouting(stream):
        return fresh(indices)


def _start(shape: Shape, keys: tuple[Any, ...]) -> int | None:
    """Return the place of the first element, unless the result's elements are not adjacent in the same buffer."""
    indices = [each for each in keys if each is not None]
    start, axis = 0, 0
    for index in indices:
        if index is ...:
            skipped = len(shape) - len(indices) + 1
            start, axis = start * prod(shape[axis : axis + skipped]), axis + skipped
            continue
        if type(index) is slice:
            first, _, step = index.indices(shape[axis])
        elif isinstance(index, mx.array | list) or not shape[axis]:
            return None
        else:
            first, step = int(index) % shape[axis], 0
        start, axis = start * shape[axis] + first, axis + 1
        if axis == len(shape) and step != 1:
            return None
    return start * prod(shape[axis:])


def _is_window(view: mx.array, whole: Shape) -> bool:
    """Say whether attention could take the view for keys or values that span all of the buffer's sequences."""
    shape = shape_of(view)
    is_keys = len(shape) > 2 and shape[-2] >= CACHE_STEP and shape[-1] <= _WIDEST_HEAD and view.itemsize == 2
    return is_keys and shape[-1] == whole[-1] and prod(shape[:-2]) == prod(whole[:-2])


def _placed(view: mx.array, whole: Shape, start: int | None, stream: Stream) -> mx.array:
    """Return the view, or a copy if its place in an array of the shape ``whole`` would do harm."""
    if start is None:
        return view
    shape, size = shape_of(view), view.itemsize
    drifts = whole[-1] * size % _ALIGNMENT and not shape[-1] * size % _ALIGNMENT and prod(shape) > shape[-1]
    harmful = drifts or start * size % _ALIGNMENT or (start and _is_window(view, whole))
    if not (harmful and prod(shape) > 1 and mx.issubdtype(view.dtype, mx.inexact) and reaches_cuda(stream)):
        return view
    with rerouting(stream):
        return fresh(view)
