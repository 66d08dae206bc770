"""MLX's functions that take sizes or bounds, given a ``TracedInt`` or a ``Length`` for one."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, token_axis
from backend_cuda.compiler.frontend.integers import TracedInt, distance
from backend_cuda.compiler.frontend.token_axis import Length
from backend_cuda.compiler.ir.graph import Unsupported

Function = Callable[..., Any]


def with_sizes(original: Function) -> Function:
    """Let a function take the length of a cache's axis as a size. Some take no subclass of ``int`` either."""

    def plain(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(plain, value))
        if type(value) is Length:
            return value.traced
        return kv_axis.size_of(value) or value if type(value) is TracedInt else value

    def function(*args: Any, **kwargs: Any) -> Any:
        return original(*map(plain, args), **kwargs)

    return function


def arange(start: Any, stop: Any = None, step: Any = None, dtype: mx.Dtype | None = None) -> mx.array:
    if stop is None:
        start, stop = 0, start
    if (values := kv_axis.range_along(start, stop)) is None:
        if (count := distance(start, stop)) is None:
            raise Unsupported("a range whose length changes at each step")
        values = mx.arange(count) + mx.array(start)
    if step not in (None, 1):
        raise Unsupported("a range that starts at a position, and has a step")
    return values.astype(dtype or mx.int32)


def with_positions(numpy_arange: Function) -> Function:
    """Let NumPy's ``arange`` count from a position. It then gives one of MLX's arrays, which NumPy cannot read."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if TracedInt in map(type, args) and not kwargs:
            return arange(*args).astype(mx.int64)
        return numpy_arange(*args, **kwargs)

    return function


def with_empty_lists(tolist: Function) -> Function:
    """An empty vector has no value to read, as where a vision tower splits its patches between one image."""

    def method(x: mx.array) -> Any:
        return [] if kv_axis.true_shape(x) == (0,) else tolist(x)

    return method


def with_slices(getitem: Function) -> Function:
    """Let indexing take ``[:length]`` of a cache's axis, and ``[offset : offset + n]`` of a table."""

    def method(x: mx.array, key: Any) -> mx.array:
        parts = list(key) if type(key) is tuple else [key]
        for i, part in enumerate(parts):
            if type(part) is slice and TracedInt in (type(part.start), type(part.stop)):
                x, parts[i] = _sliced(x, _axis_of(parts, i, x.ndim), part), slice(None)
                key = tuple(parts)
            elif type(part) is slice and Length in (type(part.start), type(part.stop)):
                x, parts[i] = _for_each_token(x, _axis_of(parts, i, x.ndim), part)
                key = tuple(parts)
        return getitem(x, key)

    return method


def _axis_of(parts: list[Any], index: int, axes: int) -> int:
    if any(isinstance(part, mx.array) and part.dtype == mx.bool_ for part in parts):
        raise Unsupported("indexing by a mask and by a position")
    if any(part is Ellipsis for part in parts[:index]):
        return axes - sum(part is not None for part in parts[index:])
    return sum(part is not None for part in parts[:index])


def _for_each_token(x: mx.array, axis: int, part: slice) -> tuple[mx.array, slice]:
    """Take ``[:tokens]`` of a table, which MLX would clip, since a trace has more tokens than any table has rows."""
    size, start = kv_axis.true_shape(x)[axis], part.start or 0
    if size in kv_axis.SIZES or token_axis.varies(size):
        return x, part
    if part.step is None and type(start) is int and start >= 0 and token_axis.fits(part.stop, size):
        return mx.take(x, mx.arange(start, part.stop), axis), slice(None)
    raise Unsupported("a slice of a table that does not have a row for each token")


def _sliced(x: mx.array, axis: int, part: slice) -> mx.array:
    size, count = kv_axis.true_shape(x)[axis], distance(part.start, part.stop)
    if (
        part.step is None
        and type(part.start) is not TracedInt
        and not part.start
        and kv_axis.size_of(part.stop) == size
    ):
        return x
    # Python would clip the slice. These comparisons keep the program to the positions where it does not.
    if part.step is None and count is not None and size not in kv_axis.SIZES and part.start >= 0 and part.stop <= size:
        return mx.take(x, arange(part.start, part.stop), axis)
    raise Unsupported("a slice whose length changes at each step")
