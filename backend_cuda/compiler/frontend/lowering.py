"""MLX's primitives, spelled in the graph's vocabulary. One that has no spelling becomes a call of MLX's function."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from math import log, prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import calls, kv_axis
from backend_cuda.compiler.ir.builder import Builder, Shape, resized
from backend_cuda.compiler.ir.graph import MAPS, Node, Op, Unsupported


class Primitive(NamedTuple):
    """One record of MLX's exporter. ``shape`` and ``dtype`` are those of the first result."""

    name: str
    inputs: list[Node]
    arguments: list[Any]
    shape: Shape
    dtype: mx.Dtype
    shapes: list[Shape]


Rule = Callable[[Builder, Primitive], Any]
_RULES: dict[str, Rule] = {}
_MAPS = {name.replace("_", ""): name for name in MAPS} | {"select": "where"}
_COMBINERS = ("maximum", "minimum", "add", "multiply", None)
"""The reductions of Scatter and SliceUpdate, in MLX's order."""
_LARGEST_SQUARE = 1 << 20
"""Scans and accumulating scatters compare every position with every other, up to this many pairs."""
_LONGEST_SORT = 2048
"""One block sorts a row by comparing every key with every other."""
_LONGEST_SCATTER = 128
"""Each element of a scatter's result looks through all the updates along the axis."""


def lower(b: Builder, p: Primitive) -> list[Node]:
    """Return the nodes of the primitive's results."""
    is_complex = mx.complex64 in (p.dtype, *(each.dtype for each in p.inputs))
    if not is_complex or p.name in ("Copy", "Depends"):
        with suppress(Unsupported):
            return _spelled(b, p)
    return calls.primitive(b, p.name, p.arguments, p.inputs, p.shapes, p.dtype)


def _spelled(b: Builder, p: Primitive) -> list[Node]:
    if rule := _RULES.get(p.name):
        result = rule(b, p)
        return [b.reshape(result, p.shape)] if isinstance(result, Node) else result
    if name := _MAPS.get(p.name.lower()):
        return [_map(b, p, name)]
    raise Unsupported(f"the primitive {p.name}")


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _map(b: Builder, p: Primitive, name: str) -> Node:
    return b.node(Op.MAP, p.inputs, p.shape, p.dtype, name=name)


def _wide(b: Builder, x: Node) -> Node:
    return b.cast(x, mx.float32) if x.dtype in (mx.float16, mx.bfloat16) else x


def _affine(b: Builder, x: Node, step: float, start: float) -> Node:
    x = x if step == 1 else b.map("multiply", x, step)
    return x if start == 0 else b.map("add", x, start)


# Elementwise


@_rule("AsType")
def _(b: Builder, p: Primitive) -> Node:
    return b.cast(p.inputs[0], p.dtype)


@_rule("Sqrt")
def _(b: Builder, p: Primitive) -> Node:
    return _map(b, p, "rsqrt" if p.arguments[0] else "sqrt")


@_rule("Log")
def _(b: Builder, p: Primitive) -> Node:
    if p.arguments[0] == 1:
        return b.cast(b.map("divide", b.map("log", _wide(b, p.inputs[0])), log(10)), p.dtype)
    return _map(b, p, "log" if p.arguments[0] else "log2")


@_rule("BitwiseBinary")
def _(b: Builder, p: Primitive) -> Node:
    names = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
    logical = ("logical_and", "logical_or", "not_equal")
    return _map(b, p, (logical if p.dtype == mx.bool_ else names)[p.arguments[0]])


@_rule("Equal")
def _(b: Builder, p: Primitive) -> Node:
    equal, (x, y), [nans_are_equal] = _map(b, p, "equal"), p.inputs, p.arguments
    if not nans_are_equal:
        return equal
    both_nan = b.map("logical_and", b.compare("not_equal", x, x), b.compare("not_equal", y, y))
    return b.map("logical_or", equal, both_nan)


@_rule("Tan")
def _(b: Builder, p: Primitive) -> Node:
    x = _wide(b, p.inputs[0])
    return b.cast(b.map("divide", b.map("sin", x), b.map("cos", x)), p.dtype)


@_rule("Sinh", "Cosh")
def _(b: Builder, p: Primitive) -> Node:
    x = _wide(b, p.inputs[0])
    exponential, combine = ("expm1", "subtract") if p.name == "Sinh" else ("exp", "add")
    twice = b.map(combine, b.map(exponential, x), b.map(exponential, b.map("negative", x)))
    return b.cast(b.map("multiply", twice, 0.5), p.dtype)


@_rule("ArcSin", "ArcCos")
def _(b: Builder, p: Primitive) -> Node:
    x = _wide(b, p.inputs[0])
    other_side = b.map("sqrt", b.map("multiply", _affine(b, x, -1, 1), _affine(b, x, 1, 1)))
    sine, cosine = (x, other_side) if p.name == "ArcSin" else (other_side, x)
    return b.cast(b.map("arctan2", sine, cosine), p.dtype)


@_rule("ArcTanh")
def _(b: Builder, p: Primitive) -> Node:
    x = _wide(b, p.inputs[0])
    twice = b.map("subtract", b.map("log1p", x), b.map("log1p", b.map("negative", x)))
    return b.cast(b.map("multiply", twice, 0.5), p.dtype)


@_rule("Divide")
def _(b: Builder, p: Primitive) -> Node:
    return _map(b, p, "divide" if mx.issubdtype(p.dtype, mx.floating) else "truncate_divide")


@_rule("FloorDivide")
def _(b: Builder, p: Primitive) -> Node:
    """A float quotient is rounded to its type first."""
    return b.map("floor", _map(b, p, "divide")) if mx.issubdtype(p.dtype, mx.floating) else _map(b, p, "floor_divide")


@_rule("Arange")
def _(b: Builder, p: Primitive) -> Node:
    start, _, step = p.arguments
    exact = mx.float32 if mx.issubdtype(p.dtype, mx.floating) else p.dtype if p.dtype.size == 8 else mx.int32
    return b.cast(_affine(b, b.cast(b.iota(p.shape[0]), exact), step, start), p.dtype)


# Layout


@_rule("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Copy", "StopGradient")
def _(b: Builder, p: Primitive) -> Node:
    return p.inputs[0]


@_rule("Depends")
def _(b: Builder, p: Primitive) -> list[Node]:
    return p.inputs[: len(p.shapes)]


@_rule("Broadcast", "Full")
def _(b: Builder, p: Primitive) -> Node:
    return b.broadcast(b.cast(p.inputs[0], p.dtype), p.shape)


@_rule("Transpose")
def _(b: Builder, p: Primitive) -> Node:
    return b.transpose(p.inputs[0], p.arguments[0])


@_rule("Concatenate")
def _(b: Builder, p: Primitive) -> Node:
    return b.concatenate(p.inputs, p.arguments[0])


@_rule("Slice")
def _(b: Builder, p: Primitive) -> Node:
    return b.slice(p.inputs[0], p.arguments[0], p.arguments[2], p.shape)


@_rule("Split")
def _(b: Builder, p: Primitive) -> list[Node]:
    starts, axis = p.arguments
    return [b.cut(p.inputs[0], axis, start, shape[axis]) for start, shape in zip((0, *starts), p.shapes, strict=True)]


def _padded(b: Builder, x: Node, value: Node, axis: int, low: int, high: int) -> Node:
    before, after = (b.broadcast(value, resized(x.shape, axis, size)) for size in (low, high))
    return b.concatenate([before, x, after], axis)


@_rule("Pad")
def _(b: Builder, p: Primitive) -> Node:
    x, value = p.inputs
    for axis, low, high in zip(*p.arguments, strict=True):
        x = _padded(b, x, b.reshape(value, ()), axis % len(x.shape), low, high)
    return x


def _put_along(b: Builder, x: Node, indices: Node, values: Node, axis: int) -> Node:
    if values.shape[axis] > _LONGEST_SCATTER:
        raise Unsupported("a long scatter")
    return b.put_along(x, indices, values, axis)


def _updated(b: Builder, x: Node, update: Node, starts: Sequence[int], steps: Sequence[int], axis: int = 0) -> Node:
    if axis == len(x.shape):
        return update
    start, step, size = starts[axis], steps[axis], update.shape[axis]
    inner = _updated(b, b.cut(x, axis, start, size, step), update, starts, steps, axis + 1)
    if step != 1 and size > 1:
        return _put_along(b, x, _affine(b, b.positions(inner.shape, axis), step, start), inner, axis)
    end = start + size
    return b.concatenate([b.cut(x, axis, 0, start), inner, b.cut(x, axis, end, x.shape[axis] - end)], axis)


@_rule("SliceUpdate")
def _(b: Builder, p: Primitive) -> Node:
    (x, update), (kind, starts, _, steps) = p.inputs, p.arguments
    if name := _COMBINERS[kind]:
        update = b.map(name, b.slice(x, starts, steps, update.shape), update)
    return _updated(b, x, update, starts, steps)


# Indexing


@_rule("DynamicSlice")
def _(b: Builder, p: Primitive) -> Node:
    (x, starts), axes = p.inputs, p.arguments[0]
    starts = b.reshape(b.cast(starts, mx.int32), (len(axes),))
    for i, axis in enumerate(axes):
        x = b.take(x, b.map("add", b.iota(p.shape[axis]), b.cut(starts, 0, i, 1)), axis)
    return b.slice(x, [0] * len(p.shape), [1] * len(p.shape), p.shape)


@_rule("DynamicSliceUpdate")
def _(b: Builder, p: Primitive) -> Node:
    (x, update, start), [axis, *others] = p.inputs, p.arguments[0]
    if others or resized(update.shape, axis, x.shape[axis]) != x.shape:
        raise Unsupported("the primitive DynamicSliceUpdate, on several axes")
    indices = b.map("add", b.positions(update.shape, axis), b.reshape(b.cast(start, mx.int32), ()))
    return _put_along(b, x, indices, update, axis)


def _wrapped(b: Builder, indices: Node, size: int) -> Node:
    indices = b.cast(indices, mx.int32)
    return b.map("where", b.compare("less", indices, 0), b.map("add", indices, size), indices)


def _as_rows(
    b: Builder, x: Node, indices: Sequence[Node], axes: Sequence[int], sizes: Sequence[int]
) -> tuple[Node, Node, list[int]]:
    """Turn windows of ``sizes``, which start at ``indices`` on ``axes``, into whole rows.

    Return ``x`` as rows, the row of each window's elements, and the order that the axes of ``x`` now have.
    """
    starts = dict(zip(axes, indices, strict=True))
    picked = [axis for axis, size in enumerate(x.shape) if axis in starts or sizes[axis] != size]
    order = picked + [axis for axis in range(len(x.shape)) if axis not in picked]
    wide, batch = [axis for axis in picked if sizes[axis] > 1], indices[0].shape if indices else ()
    shape = (*batch, *(sizes[axis] for axis in wide))

    def position(axis: int) -> Node:
        start = _wrapped(b, starts[axis], x.shape[axis]) if axis in starts else b.scalar(0, mx.int32)
        start = b.broadcast(b.reshape(start, (*start.shape, *[1] * len(wide))), shape)
        return b.map("add", start, b.positions(shape, len(batch) + wide.index(axis))) if axis in wide else start

    if len(picked) == len(indices) == 1 and not wide:
        flat = indices[0]
    else:
        flat = position(picked[0])
        for axis in picked[1:]:
            flat = b.map("add", b.map("multiply", flat, x.shape[axis]), position(axis))
    rows = b.transpose(x, order)
    return b.reshape(rows, (prod(rows.shape[: len(picked)]), *rows.shape[len(picked) :])), flat, order


def _in_order(b: Builder, x: Node, order: Sequence[int], sizes: Sequence[int]) -> Node:
    """Split ``x`` into windows whose axes are in ``order``, and put those axes back."""
    if 0 in sizes:
        raise Unsupported("empty windows")
    x = b.reshape(x, (prod(x.shape) // prod(sizes), *(sizes[axis] for axis in order)))
    return b.transpose(x, [0, *(1 + order.index(axis) for axis in range(len(order)))])


@_rule("Gather")
def _(b: Builder, p: Primitive) -> Node:
    (x, *indices), (axes, sizes) = p.inputs, p.arguments
    rows, flat, order = _as_rows(b, x, indices, axes, sizes)
    return _in_order(b, b.take(rows, flat, 0), order, sizes)


@_rule("GatherAxis")
def _(b: Builder, p: Primitive) -> Node:
    return b.take_along(p.inputs[0], p.inputs[1], p.arguments[0])


def _sum_where(b: Builder, name: str, test: str, sources: Node, values: Node, size: int, axis: int) -> Node:
    """At each of ``size`` positions along ``axis``, sum the values whose source passes ``test`` against it."""
    sources, values = b.swap(sources, axis, -1), b.swap(values, axis, -1)
    *batch, count = values.shape
    square = (*batch, size, count)
    if prod(square) > _LARGEST_SQUARE:
        raise Unsupported(f"the primitive {name}, on a long axis")
    sources, values = (b.broadcast(b.reshape(each, (*batch, 1, count)), square) for each in (sources, values))
    chosen = b.map("where", b.compare(test, sources, b.positions(square, len(batch))), _wide(b, values), 0)
    return b.swap(b.reshape(b.cast(b.reduce("sum", chosen), values.dtype), (*batch, size)), axis, -1)


def _scattered(b: Builder, name: str, x: Node, indices: Node, values: Node, axis: int, combiner: str | None) -> Node:
    if combiner is None:
        return _put_along(b, x, indices, values, axis)
    if combiner != "add":
        raise Unsupported(f"the primitive {name}, with {combiner}")
    indices = b.broadcast(_wrapped(b, indices, x.shape[axis]), values.shape)
    return b.map("add", x, _sum_where(b, name, "equal", indices, values, x.shape[axis], axis))


@_rule("ScatterAxis")
def _(b: Builder, p: Primitive) -> Node:
    (x, indices, values), (replaces, axis) = p.inputs, p.arguments
    return _scattered(b, p.name, x, indices, values, axis, None if replaces else "add")


@_rule("Scatter")
def _(b: Builder, p: Primitive) -> Node:
    (x, *indices, values), (kind, axes) = p.inputs, p.arguments
    if 0 in values.shape:
        return x
    sizes = values.shape[-len(x.shape) :]
    rows, flat, order = _as_rows(b, x, indices, axes, sizes)
    values = b.transpose(b.reshape(values, (prod(values.shape) // prod(sizes), *sizes)), [0, *(1 + i for i in order)])
    count = prod(flat.shape)
    flat, values = b.reshape(flat, (count, *[1] * len(rows.shape[1:]))), b.reshape(values, (count, *rows.shape[1:]))
    return _in_order(b, _scattered(b, p.name, rows, flat, values, 0, _COMBINERS[kind]), order, x.shape)


# Reductions and sorts


@_rule("Reduce")
def _(b: Builder, p: Primitive) -> Node:
    kind, axes = p.arguments
    x = b.cast(p.inputs[0], p.dtype)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    x = b.transpose(b.cast(x, mx.int32) if p.dtype == mx.bool_ else _wide(b, x), [*kept, *axes])
    x = b.reshape(x, (*x.shape[: len(kept)], prod(x.shape[len(kept) :])))
    return b.cast(b.reduce(("min", "max", "sum", "prod", "min", "max")[kind], x), p.dtype)


@_rule("Scan")
def _(b: Builder, p: Primitive) -> Node:
    kind, axis, reverse, inclusive = p.arguments
    if kind != 2:
        raise Unsupported("the primitive Scan, other than a sum")
    test = ("greater" if reverse else "less") + ("_equal" if inclusive else "")
    return _sum_where(b, p.name, test, b.positions(p.shape, axis), b.cast(p.inputs[0], p.dtype), p.shape[axis], axis)


def _exponentials(b: Builder, x: Node) -> tuple[Node, Node, Node]:
    x = _wide(b, x)
    largest = b.reduce("max", x, softmax=True)
    terms = b.map("exp", b.map("subtract", x, largest))
    return largest, terms, b.reduce("sum", terms, softmax=True)


@_rule("Softmax")
def _(b: Builder, p: Primitive) -> Node:
    _, terms, total = _exponentials(b, p.inputs[0])
    return b.cast(b.map("divide", terms, total), p.dtype)


@_rule("LogSumExp")
def _(b: Builder, p: Primitive) -> Node:
    largest, _, total = _exponentials(b, p.inputs[0])
    infinite = b.compare("equal", b.map("abs", largest), float("inf"))
    return b.cast(b.map("where", infinite, largest, b.map("add", largest, b.map("log", total))), p.dtype)


@_rule("ArgSort", "ArgPartition", "Sort", "Partition")
def _(b: Builder, p: Primitive) -> Node:
    axis = p.arguments[-1]
    x = b.swap(p.inputs[0], axis, -1)
    may_be_top_k = p.name == "ArgPartition" and x.shape[-1] in kv_axis.SIZES
    if (x.shape[-1] > _LONGEST_SORT and not may_be_top_k) or x.dtype.size == 8:
        raise Unsupported("a long sort, or one of 64-bit keys")
    order = b.node(Op.ARGSORT, (x,), x.shape, mx.uint32)
    return b.swap(order if p.name.startswith("Arg") else b.take_along(x, order, len(x.shape) - 1), axis, -1)


@_rule("ArgReduce")
def _(b: Builder, p: Primitive) -> Node:
    largest, axis = p.arguments
    x = b.swap(p.inputs[0], axis, -1)
    x = b.cast(x, mx.int32) if x.dtype == mx.bool_ else x
    best = b.compare("equal", x, b.reduce("max" if largest else "min", x))
    first = b.reduce("min", b.map("where", best, b.positions(x.shape, len(x.shape) - 1), x.shape[-1] - 1))
    return b.swap(b.cast(first, p.dtype), axis, -1)


# Products


@_rule("Matmul")
def _(b: Builder, p: Primitive) -> Node:
    return b.matmul(p.inputs[0], b.swap_matrices(p.inputs[1]))


@_rule("AddMM")
def _(b: Builder, p: Primitive) -> Node:
    (x, w, addend), (alpha, beta) = p.inputs, p.arguments
    product = _affine(b, _wide(b, b.matmul(x, b.swap_matrices(w))), alpha, 0)
    return b.cast(b.map("add", product, _affine(b, _wide(b, addend), beta, 0)), p.dtype)


@_rule("GatherMM")
def _(b: Builder, p: Primitive) -> Node:
    def picked(stack: Node, indices: Node) -> Node:
        return b.take(b.reshape(stack, (prod(stack.shape[:-2]), *stack.shape[-2:])), indices, 0)

    x, w, lhs, rhs = p.inputs
    return b.matmul(picked(x, lhs), picked(b.swap_matrices(w), rhs))


@_rule("Convolution")
def _(b: Builder, p: Primitive) -> Node:
    (x, w), (strides, low, high, dilation, input_dilation, groups, flip) = p.inputs, p.arguments
    if len(x.shape) != 3 or not x.shape[2] == groups == w.shape[0] or flip or input_dilation[0] != 1:
        raise Unsupported("the primitive Convolution, other than depthwise in one dimension")
    x = _padded(b, x, b.scalar(0, x.dtype), 1, low[0], high[0])
    terms = (
        b.map(
            "multiply",
            _wide(b, b.cut(x, 1, tap * dilation[0], p.shape[1], strides[0])),
            _wide(b, b.reshape(b.cut(w, 1, tap, 1), (groups,))),
        )
        for tap in range(w.shape[1])
    )
    return b.cast(reduce(lambda total, term: b.map("add", total, term), terms), p.dtype)
