"""Check that a graph keeps the rules in ``graph.py``'s table. Each op has one spec."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from sys import maxsize
from types import UnionType
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.compiler.ir.graph import MAPS, Node, Op, Unsupported, walk
from backend_cuda.ops.formats import DENSE, Format

Attributes = Mapping[str, type | UnionType]
Check = Callable[..., None]
"""Takes a node and then its inputs."""


class InvalidGraph(Unsupported):
    """A fault of the compiler's. It costs the user speed only: the call runs op by op, and ``stats()`` says why."""


class _BrokenRule(Exception):
    pass


class Spec(NamedTuple):
    inputs: range
    attributes: Attributes
    optional: Attributes | None
    """The other attributes that it may have, or ``None`` for any."""
    check: Check


SPECS: dict[Op, Spec] = {}
_NO_OTHERS: Attributes = {}


def verify(outputs: Iterable[Node]) -> None:
    """Raise :class:`InvalidGraph` at the first node behind ``outputs`` that breaks its spec."""
    for node in walk(outputs):
        try:
            _check(node, SPECS[node.op])
        except _BrokenRule as rule:
            operands = ", ".join(map(_type_of, node.inputs))
            name = node.attrs.get("name", node.op)
            raise InvalidGraph(f"an invalid graph, in which {name}({operands}) -> {_type_of(node)} {rule}") from None


def _check(node: Node, spec: Spec) -> None:
    _require(type(node.shape) is tuple and min((0, *node.shape)) == 0, "must have a tuple of sizes as its shape")
    _require(len(node.inputs) in spec.inputs, "has the wrong number of inputs")
    for name in spec.attributes:
        if name not in node.attrs:
            raise _BrokenRule(f"lacks the attribute '{name}'")
    for name, value in node.attrs.items():
        kind = spec.attributes.get(name) or (object if spec.optional is None else spec.optional.get(name))
        if kind is None:
            raise _BrokenRule(f"has the unknown attribute '{name}'")
        if not isinstance(value, kind):
            raise _BrokenRule(f"has a {type(value).__name__} as its '{name}'")
    spec.check(node, *node.inputs)


def _spec(
    *ops: Op, inputs: int | range, optional: Attributes | None = _NO_OTHERS, **attributes: type | UnionType
) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        counts = inputs if isinstance(inputs, range) else range(inputs, inputs + 1)
        SPECS.update(dict.fromkeys(ops, Spec(counts, attributes, optional, check)))
        return check

    return register


def _at_least(count: int) -> range:
    return range(count, maxsize)


def _type_of(node: Node) -> str:
    return f"{str(node.dtype).rpartition('.')[2]}{list(node.shape)}"


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise _BrokenRule(rule)


def _gives(node: Node, shape: Sequence[int], dtype: mx.Dtype | None = None) -> None:
    if node.shape != tuple(shape):
        raise _BrokenRule(f"must have the shape {list(shape)}")
    if dtype is not None and node.dtype != dtype:
        raise _BrokenRule(f"must have the dtype {dtype}")


def _has_axes(count: int, *nodes: Node) -> None:
    _require(all(len(node.shape) == count for node in nodes), f"needs operands of {count} axes")


def _are_floats(*nodes: Node) -> None:
    _require(all(mx.issubdtype(node.dtype, mx.floating) for node in nodes), "works on floats only")


def _are_indices(*nodes: Node) -> None:
    _require(all(mx.issubdtype(node.dtype, mx.integer) for node in nodes), "needs integers as indices")


def _are_counts(*nodes: Node) -> None:
    _are_indices(*nodes)
    _require(not any(node.shape for node in nodes), "needs a position or a count of shape []")


def _axis(node: Node, x: Node) -> int:
    axis: int = node.attrs["axis"]
    _require(0 <= axis < len(x.shape), "has an axis out of range")
    return axis


def _equal_but_for(axis: int, a: Shape, b: Shape) -> None:
    _require(len(a) == len(b) and resized(a, axis, 0) == resized(b, axis, 0), "needs its operands' other axes equal")


# Leaves


@_spec(Op.INPUT, inputs=0, slot=int, optional={"offset": int})
def _input(node: Node) -> None:
    _require(node.attrs["slot"] >= 0, "has a negative slot")


@_spec(Op.INTEGER, inputs=0, slot=int)
def _integer(node: Node) -> None:
    _input(node)
    _gives(node, (), mx.int32)


@_spec(Op.WEIGHT, inputs=0, array=mx.array, optional={"transposed": bool})
def _weight(node: Node) -> None:
    array = node.attrs["array"]
    _gives(node, array.shape[::-1] if node.attrs.get("transposed") else array.shape, array.dtype)


@_spec(Op.POOL, inputs=0, address=int, store=object)
def _pool(node: Node) -> None:
    _has_axes(3, node)


@_spec(Op.SCALAR, inputs=0, value=int | float | complex)
def _scalar(node: Node) -> None:
    _gives(node, ())


@_spec(Op.IOTA, inputs=0)
def _iota(node: Node) -> None:
    _gives(node, (prod(node.shape),), mx.int32)


# Elementwise

_COMPARISONS = frozenset(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"])
_BINARY = _COMPARISONS.union(
    ["add", "subtract", "multiply", "divide", "floor_divide", "truncate_divide", "remainder", "power"],
    ["maximum", "minimum", "arctan2", "logaddexp", "logical_and", "logical_or"],
    ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"],
)


@_spec(Op.MAP, inputs=range(1, 4), name=str)
def _map(node: Node, *operands: Node) -> None:
    name = node.attrs["name"]
    _require(name in MAPS, "is not one of MAPS")
    _require(len(operands) == (3 if name == "where" else 2 if name in _BINARY else 1), "has the wrong number of inputs")
    for each in operands:
        _require(each.shape == node.shape, "needs operands of its own shape")
    if name == "where":
        _require(operands[0].dtype == mx.bool_, "needs a bool condition")
        operands = operands[1:]
    _require(operands[0].dtype == operands[-1].dtype, "needs operands of one dtype")
    _gives(node, node.shape, mx.bool_ if name in _COMPARISONS else operands[0].dtype)


@_spec(Op.CAST, inputs=1)
def _cast(node: Node, x: Node) -> None:
    _gives(node, x.shape)


# Layout


@_spec(Op.RESHAPE, inputs=1)
def _reshape(node: Node, x: Node) -> None:
    _require(prod(node.shape) == prod(x.shape), "changes the number of elements")
    _gives(node, node.shape, x.dtype)


@_spec(Op.BROADCAST, inputs=1)
def _broadcast(node: Node, x: Node) -> None:
    _require(len(x.shape) <= len(node.shape), "drops an axis")
    pairs = zip(reversed(x.shape), reversed(node.shape), strict=False)
    _require(all(before in (1, after) for before, after in pairs), "stretches an axis that is not 1")
    _gives(node, node.shape, x.dtype)


@_spec(Op.TRANSPOSE, inputs=1, axes=tuple)
def _transpose(node: Node, x: Node) -> None:
    axes = node.attrs["axes"]
    _require(sorted(axes) == list(range(len(x.shape))), "must name each axis once")
    _gives(node, [x.shape[axis] for axis in axes], x.dtype)


@_spec(Op.SLICE, inputs=1, starts=tuple, steps=tuple)
def _slice(node: Node, x: Node) -> None:
    starts, steps = node.attrs["starts"], node.attrs["steps"]
    _require(len(starts) == len(steps) == len(node.shape) == len(x.shape), "needs a start and a step for each axis")
    for start, step, count, length in zip(starts, steps, node.shape, x.shape, strict=True):
        last = start + step * (count - 1)
        _require(count == 0 or (0 <= start < length and 0 <= last < length), "reaches outside its operand")
    _gives(node, node.shape, x.dtype)


@_spec(Op.CONCATENATE, inputs=_at_least(1), axis=int)
def _concatenate(node: Node, *parts: Node) -> None:
    axis = _axis(node, node)
    for part in parts:
        _equal_but_for(axis, part.shape, node.shape)
        _gives(node, node.shape, part.dtype)
    _gives(node, resized(node.shape, axis, sum(part.shape[axis] for part in parts)))


# Indexing


@_spec(Op.TAKE, inputs=2, axis=int)
def _take(node: Node, x: Node, indices: Node) -> None:
    axis = _axis(node, x)
    _are_indices(indices)
    _gives(node, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


@_spec(Op.TAKE_ALONG, inputs=2, axis=int)
def _take_along(node: Node, x: Node, indices: Node) -> None:
    _are_indices(indices)
    _equal_but_for(_axis(node, x), x.shape, indices.shape)
    _gives(node, indices.shape, x.dtype)


@_spec(Op.PUT_ALONG, inputs=3, axis=int)
def _put_along(node: Node, x: Node, indices: Node, values: Node) -> None:
    _are_indices(indices)
    _equal_but_for(_axis(node, x), x.shape, indices.shape)
    _require(values.shape == indices.shape and values.dtype == x.dtype, "needs one value of x's dtype for each index")
    _gives(node, x.shape, x.dtype)


# Reductions and sorts


@_spec(Op.REDUCE, inputs=1, kind=str, optional={"softmax": bool})
def _reduce(node: Node, x: Node) -> None:
    _require(node.attrs["kind"] in ("sum", "prod", "max", "min"), "has an unknown kind")
    _require(x.shape, "needs an axis")
    _gives(node, (*x.shape[:-1], 1), x.dtype)


@_spec(Op.ARGSORT, inputs=1, optional={"end": int})
def _argsort(node: Node, x: Node) -> None:
    _require(x.shape, "needs an axis")
    _gives(node, x.shape, mx.uint32)


@_spec(Op.TOP_K, inputs=2, largest=bool)
def _top_k(node: Node, x: Node, length: Node) -> None:
    _require(x.shape and node.shape[-1:] <= x.shape[-1:], "needs rows that are at least as long as its own")
    _are_counts(length)
    _gives(node, (*x.shape[:-1], *node.shape[-1:]), mx.uint32)


# Products


def _unpacked_shape(node: Node, w: Node, *factors: Node) -> Shape:
    """Check packed weights against their scales and biases, and return the shape of what they stand for."""
    format = node.attrs["format"]
    if format == DENSE:
        _require(not factors, "has scales for unquantized weights")
        return w.shape
    _require(len(factors) == (2 if format.mode == "affine" else 1), f"has the wrong operands for {format.mode}")
    _require(w.dtype == mx.uint32 and w.shape, "needs codes packed in uint32")
    *rows, words = w.shape
    width = words * 32 // format.bits
    for each in factors:
        _require(each.shape == (*rows, width // format.group_size), "needs one scale for each group of codes")
        _require(each.dtype == format.scale_dtype, "needs scales of its format's dtype")
    return (*rows, width)


def _are_in_memory(*weights: Node) -> None:
    _require(all(each.op in (Op.WEIGHT, Op.STACK, Op.POOL) for each in weights), "needs weights that are not computed")


@_spec(Op.STACK, inputs=_at_least(1))
def _stack(node: Node, *weights: Node) -> None:
    _require(all(each.op == Op.WEIGHT for each in weights), "needs weights that are not computed")
    for each in weights:
        _gives(node, (len(weights), *each.shape), each.dtype)


@_spec(Op.MATMUL, inputs=2)
def _matmul(node: Node, x: Node, w: Node) -> None:
    _require(len(x.shape) >= 2, "needs matrices")
    _equal_but_for(len(x.shape) - 2, x.shape, w.shape)
    _require(x.dtype == w.dtype, "needs operands of one dtype")
    _gives(node, (*x.shape[:-1], w.shape[-2]), x.dtype)


@_spec(Op.DEQUANTIZE, inputs=range(2, 4), format=Format)
def _dequantize(node: Node, *packed: Node) -> None:
    _are_floats(node)
    _gives(node, _unpacked_shape(node, *packed))


@_spec(Op.QMM, inputs=range(3, 5), format=Format)
def _qmm(node: Node, x: Node, *packed: Node) -> None:
    _has_axes(2, x, *packed)
    _are_floats(node, x)
    _are_in_memory(*packed)
    n, k = _unpacked_shape(node, *packed)
    _require(x.shape[1] == k, "needs x as wide as w")
    _gives(node, (x.shape[0], n))


@_spec(Op.GATHER_QMM, inputs=range(4, 6), format=Format, transpose=bool)
def _gather_qmm(node: Node, x: Node, matrices: Node, *packed: Node) -> None:
    _has_axes(3, x, *packed)
    _are_floats(node, x)
    _are_indices(matrices)
    _are_in_memory(*packed)
    _, rows, columns = _unpacked_shape(node, *packed)
    n, k = (rows, columns) if node.attrs["transpose"] else (columns, rows)
    _require(matrices.shape == x.shape[:1], "needs one matrix for each item")
    _require(x.shape[2] == k, "needs x as wide as w")
    _gives(node, (*x.shape[:2], n))


@_spec(Op.GEMV, inputs=range(3, 6), format=Format, parts=int)
def _gemv(node: Node, x: Node, matrices: Node, *packed: Node) -> None:
    _has_axes(3, x)
    _are_floats(node)
    _are_in_memory(*(each for each in packed if each.op != Op.INPUT))  # A KV buffer may be the matrix.
    _require(x.dtype in (mx.float16, mx.bfloat16), "needs x in a tensor core's type")
    (items, columns, width), parts = x.shape, node.attrs["parts"]
    listed = matrices.inputs[0] if matrices.op == Op.GROUPS else matrices
    _require(listed.shape == (items,) and listed.dtype == mx.uint32, "needs one uint32 matrix for each item")
    *_, n, k = _unpacked_shape(node, *packed)
    _require(width == k, "needs x as wide as w")
    _require(parts > 0 and columns % parts == 0, "needs the same number of parts for each row")
    _gives(node, (items, columns // parts, n))


@_spec(Op.GROUPS, inputs=1)
def _groups(node: Node, matrices: Node) -> None:
    _has_axes(1, matrices)
    _has_axes(2, node)
    _gives(node, node.shape, mx.uint32)


# Streamed experts


@_spec(Op.FETCH, Op.ASSIGN, inputs=_at_least(2))
@_spec(Op.FILL, inputs=2)
def _fetch(node: Node, experts: Node, *_: Node) -> None:
    _has_axes(1, experts)
    _require(experts.dtype == mx.uint32, "needs uint32 experts")
    _gives(node, experts.shape, mx.uint32)


# Attention and the delta rule


@_spec(Op.CACHE_WRITE, inputs=4)
def _cache_write(node: Node, buffer: Node, rows: Node, position: Node, sequences: Node) -> None:
    _require(buffer.op == Op.INPUT, "must write into an input")
    _has_axes(4, buffer, rows)
    _equal_but_for(2, buffer.shape, rows.shape)
    _require(rows.dtype == buffer.dtype, "needs operands of one dtype")
    _are_counts(position, sequences)
    _gives(node, buffer.shape, buffer.dtype)


@_spec(Op.ATTENTION, inputs=range(4, 7), scale=float, causal=bool, masked=bool, sinks=bool)
def _attention(node: Node, q: Node, k: Node, v: Node, length: Node, *rest: Node) -> None:
    _require(len(rest) == node.attrs["masked"] + node.attrs["sinks"], "has the wrong number of inputs")
    _has_axes(4, q, k, v)
    _are_floats(q)
    _are_counts(length)
    batch, heads, queries, width = q.shape
    _require(q.dtype == k.dtype == v.dtype, "needs operands of one dtype")
    _require(k.shape[:3] == v.shape[:3], "needs one value for each key")
    _require(k.shape[0] == batch and k.shape[3] == width, "needs keys of the queries' batch and width")
    _require(k.shape[1] and heads % k.shape[1] == 0, "needs as many query heads for each key head")
    if node.attrs["masked"]:
        _require(rest[0].shape == (batch, heads, queries, k.shape[2]), "needs a mask for each query and key")
    if node.attrs["sinks"]:
        _require(rest[-1].shape == (heads,), "needs one sink for each head")
    _gives(node, (batch, heads, queries, v.shape[3]), q.dtype)


@_spec(Op.DELTA_STATE, inputs=6)
def _delta_state(node: Node, q: Node, k: Node, v: Node, g: Node, beta: Node, state: Node) -> None:
    _has_axes(4, state)
    _are_floats(node)
    batch, heads, dv, dk = state.shape
    _require(q.shape == k.shape == g.shape == (batch, heads, dk), "needs q, k and g of shape [B, H, Dk]")
    _require(v.shape == (batch, heads, dv) and beta.shape == (batch, heads), "needs v [B, H, Dv] and beta [B, H]")
    _gives(node, state.shape)


@_spec(Op.DELTA_OUTPUT, inputs=1)
def _delta_output(node: Node, state: Node) -> None:
    _require(state.op == Op.DELTA_STATE, "must read a delta_state")
    _gives(node, state.shape[:3])


# Calls and prompts


@_spec(Op.CALL, inputs=_at_least(0), name=str, function=object, optional=None)
def _call(node: Node, *_: Node) -> None:
    _require(callable(node.attrs["function"]), "needs a function")


@_spec(Op.RESULT, inputs=1, index=int)
def _result(node: Node, source: Node) -> None:
    _require(source.op in (Op.CALL, Op.DELTA_SCAN), "must read a node of several results")
    _require(node.attrs["index"] >= 1, "must have an index from 1")


@_spec(Op.KV_APPEND, inputs=2, slot=int, optional=None)
def _kv_append(node: Node, rows: Node, position: Node) -> None:
    _has_axes(4, rows)
    _are_counts(position)
    _equal_but_for(2, node.shape, rows.shape)
    _gives(node, node.shape, rows.dtype)


@_spec(Op.CAUSAL_MASK, inputs=1, window=int | None, optional=None)
def _causal_mask(node: Node, position: Node) -> None:
    _are_counts(position)
    _has_axes(2, node)
    _gives(node, node.shape, mx.bool_)


@_spec(Op.DELTA_SCAN, inputs=6, optional=None)
def _delta_scan(node: Node, q: Node, k: Node, v: Node, g: Node, beta: Node, state: Node) -> None:
    _has_axes(4, q, k, v, state)
    _gives(node, v.shape)
