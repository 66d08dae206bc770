"""What can be known of a node that is made of scalars and ranges alone: a number, or a causal mask."""

from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.analysis import VIEWS, ancestors
from backend_cuda.compiler.ir.graph import Node, Op

HIDING_BIAS = -9984.0
"""Added to a score, this or less leaves its key no weight. It is BERT's -10,000, as bfloat16 rounds it."""

_OPS = (Op.SCALAR, Op.IOTA, Op.MAP, Op.CAST, *VIEWS)
_EXACT = (mx.int32, mx.int64, mx.float32)
_ORDERS = {"less": (1, 1), "less_equal": (1, 0), "greater": (-1, 1), "greater_equal": (-1, 0)}
"""Between integers, each of these means ``sign * (a - b) + gap <= 0``."""


class _Linear(NamedTuple):
    """An integer, as a function of a score's place."""

    per_query: int
    per_key: int
    constant: int

    def plus(self, other: "_Linear", sign: int) -> "_Linear":
        return _Linear(*(a + sign * b for a, b in zip(self, other, strict=True)))


_ZERO, _QUERY, _KEY = _Linear(0, 0, 0), _Linear(1, 0, 0), _Linear(0, 1, 0)
Axes = tuple[_Linear | None, ...]
"""What the index along each axis of a node is, or ``None`` if it is neither the query nor the key."""


def number(node: Node) -> float | None:
    """Return the value that all the node's elements have."""
    values = _values(node, (None,) * len(node.shape), 0)
    return None if values is None else values[0]


def is_causal(mask: Node) -> bool:
    """Say whether a mask, bool or additive, shows the last query every key and each query before it one fewer."""
    *others, queries, keys = mask.shape
    if not 1 < queries <= keys or token_axis.parse(keys - queries):
        return False
    if (values := _values(mask, (*(None for _ in others), _QUERY, _KEY), keys - queries)) is None:
        return False
    seen, hidden = values
    return bool(seen and not hidden) if mask.dtype == mx.bool_ else seen == 0 and hidden <= HIDING_BIAS


def _values(node: Node, axes: Axes, earlier: int) -> tuple[float, float] | None:
    """Return the node's value where ``key <= query + earlier``, and its value elsewhere."""
    if any(each.op not in _OPS or each.dtype == mx.complex64 for each in ancestors([node], lambda _: False)):
        return None
    with mx.stream(mx.cpu):
        pair = _pair(node, axes, earlier)
        return None if pair is None else (pair[0].item(), pair[1].item())


def _pair(node: Node, axes: Axes, earlier: int) -> mx.array | None:
    node, axes = _beneath_views(node, axes)
    if node.op == Op.SCALAR:
        value = node.attrs["value"]
        return None if _may_count_tokens(value) else mx.array([value, value], node.dtype)
    if node.op not in (Op.MAP, Op.CAST):
        return None
    if node.attrs.get("name") in _ORDERS and (pair := _compared(node, axes, earlier)) is not None:
        return pair
    inputs = [pair for each in node.inputs if (pair := _pair(each, axes, earlier)) is not None]
    return reference.evaluate(node, inputs) if len(inputs) == len(node.inputs) else None


def _may_count_tokens(value: float) -> bool:
    """A replay puts the real count in the place of such a scalar."""
    return token_axis.TOKENS / 2 < value < float("inf")


def _compared(node: Node, axes: Axes, earlier: int) -> mx.array | None:
    left, right = (_linear(each, axes) for each in node.inputs)
    if left is None or right is None:
        return None
    sign, gap = _ORDERS[node.attrs["name"]]
    at_most_zero = _Linear(0, 0, gap).plus(left.plus(right, -1), sign)
    if at_most_zero == (-1, 1, -earlier):
        return mx.array([True, False])
    return mx.array([False, True]) if at_most_zero == (1, -1, earlier + 1) else None


def _linear(node: Node, axes: Axes) -> _Linear | None:
    node, axes = _beneath_views(node, axes)
    if node.dtype not in _EXACT:
        return None
    if node.op == Op.IOTA:
        return axes[0]
    if node.op == Op.SCALAR:
        return _Linear(0, 0, int(value)) if (value := float(node.attrs["value"])).is_integer() else None
    if node.op == Op.CAST:
        return _linear(node.inputs[0], axes)
    if sign := {"add": 1, "subtract": -1}.get(node.attrs.get("name", "")):
        left, right = (_linear(each, axes) for each in node.inputs)
        return None if left is None or right is None else left.plus(right, sign)
    return None


def _beneath_views(node: Node, axes: Axes) -> tuple[Node, Axes]:
    while node.op in VIEWS:
        [source] = node.inputs
        if node.op == Op.TRANSPOSE:
            axes = tuple(axes[node.attrs["axes"].index(axis)] for axis in range(len(axes)))
        elif node.op == Op.BROADCAST:
            axes = axes[len(axes) - len(source.shape) :]
        elif [size for size in node.shape if size > 1] == [size for size in source.shape if size > 1]:
            long = (axis for axis, size in zip(axes, node.shape, strict=True) if size > 1)
            axes = tuple(next(long) if size > 1 else None for size in source.shape)
        else:
            axes = (None,) * len(source.shape)
        node, axes = source, tuple(axis if size > 1 else _ZERO for axis, size in zip(axes, source.shape, strict=True))
    return node, axes
