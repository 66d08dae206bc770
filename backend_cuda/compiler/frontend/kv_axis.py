"""The axis of a KV cache whose length changes at every step.

A trace gives that axis a size that no real axis has, which shows where it goes. Python code gets a
``TracedInt`` for it. Any op whose result would depend on the unused rows makes the step ``Unsupported``.
"""

import sys
import threading
from collections.abc import Container, Mapping, Sequence
from math import inf, prod
from types import FrameType
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.frontend.integers import TracedInt, distance
from backend_cuda.compiler.ir.analysis import LAYOUT, unbroadcast
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.runtime.tracing import record_of

SIZES = range(10_000_019, 10_001_019)
"""One for each set of caches that have the same length."""

true_shape = mx.array.shape.__get__
_true_len = mx.array.__len__


class Bounds(NamedTuple):
    capacity: int
    slot: int
    """The integer that counts the rows in use."""
    visible: int | None = None
    """If the axis has only the last of those rows, the integer that counts them."""

    def length(self, b: Builder) -> Node:
        return b.node(Op.INTEGER, (), (), mx.int32, slot=self.slot)

    def first_row(self, b: Builder) -> Node:
        return b.map("subtract", self.length(b), b.node(Op.INTEGER, (), (), mx.int32, slot=self.visible))

    def are_visible(self, b: Builder) -> Node:
        rows = b.iota(self.capacity)
        in_use = b.compare("less", rows, self.length(b))
        if self.visible is None:
            return in_use
        return b.map("logical_and", in_use, b.compare("greater_equal", rows, self.first_row(b)))

    def filled(self, b: Builder, x: Node, value: float) -> Node:
        """Put ``value`` in the places along the last axis that are not visible."""
        return b.map("where", b.broadcast(self.are_visible(b), x.shape), x, value)


class _Lengths(threading.local):
    def __init__(self) -> None:
        self.by_size: dict[int, TracedInt] = {}
        self.first_rows: dict[int, mx.array | None] = {}
        self.spans: list[tuple[int, mx.array, TracedInt]] = []


_lengths = _Lengths()


def set_length(size: int, length: TracedInt, first_row: mx.array | None = None) -> None:
    """Have ``array.shape`` give ``length`` in place of ``size``, until :func:`forget_lengths`."""
    _lengths.by_size[size], _lengths.first_rows[size] = length, first_row


def first_position(size: int, end: TracedInt, start: mx.array) -> mx.array:
    """Note that the axis has the positions from ``start`` to before ``end``, and return ``start``."""
    _lengths.spans.append((size, start.__copy__(), end))
    return start


def forget_lengths() -> None:
    _lengths.__init__()  # type: ignore[misc]


def range_along(start: Any, stop: Any) -> mx.array | None:
    """Return ``arange(start, stop)``, if it has a value for each row of a cache."""
    if type(start) is int and start == 0 and type(stop) is TracedInt and (size := size_of(stop)):
        return _row_numbers(size)
    for size, first, end in _lengths.spans if isinstance(start, mx.array) else ():
        if record_of(start) == record_of(first) and distance(stop, end) == 0:
            return _row_numbers(size) + start
    return None


def _row_numbers(size: int) -> mx.array:
    first_row = _lengths.first_rows[size]
    return mx.arange(size) if first_row is None else mx.arange(size) - first_row


def size_of(length: Any) -> int | None:
    """Return the size that stands for ``length``, if it is that of a cache's axis."""
    own = (size for size, each in _lengths.by_size.items() if each is length)
    equal = (size for size, each in _lengths.by_size.items() if distance(each, length) == 0)
    return next(own, None) or next(equal, None)


def _shape(array: mx.array, caller: FrameType) -> tuple[Any, ...]:
    shape = true_shape(array)
    if not shape or max(shape) < token_axis.SEQUENCES:
        return shape
    lengths = _lengths.by_size
    return tuple(lengths[size] if size in lengths else token_axis.as_seen_by(caller, size) for size in shape)


def _len(array: mx.array) -> int:
    if not array.ndim:
        return _true_len(array)
    caller = sys._getframe(1)
    token_axis.refuse_plain_length(caller, _true_len(array))
    return _shape(array, caller)[0]


HIDING = {
    "shape": property(lambda array: _shape(array, sys._getframe(1))),
    "size": property(lambda array: prod(_shape(array, sys._getframe(1)))),
    "nbytes": property(lambda array: prod(_shape(array, sys._getframe(1))) * array.itemsize),
    "__len__": _len,
}
"""What replaces attributes of ``mx.array`` during a trace. Ordinary arrays see no difference."""


def read_only_by_attention(outputs: Sequence[Node]) -> set[int]:
    """Return the sizes along which a kernel can compute everything row by row, where attention reads it.

    Each is that of buffers which are read only through their writes, and whose heads and rows no reshape merges.
    """
    inline = (Op.INPUT, Op.IOTA, Op.MAP, Op.CAST, Op.DEQUANTIZE, Op.ATTENTION, *LAYOUT)
    written, others = set[int](), {size for node in outputs if node.op != Op.CACHE_WRITE for size in node.shape}
    grown: dict[int, int] = {}
    for node in walk(outputs):
        if node.op == Op.CACHE_WRITE:
            written.add(node.shape[2])
            grown[node.inputs[0].shape[2]] = node.shape[2]
            continue
        splits_rows = node.op == Op.RESHAPE and node.inputs[0].shape[-1:] != node.shape[-1:]
        for each in node.inputs:
            if node.op not in inline or each.op == Op.INPUT or (splits_rows and each.op == Op.CACHE_WRITE):
                others.update(each.shape)
        if node.op not in inline:
            others.update(node.shape)
    return written - others - {grown[size] for size in others if size in grown}


def resolve(outputs: Sequence[Node], bounds: Mapping[int, Bounds]) -> list[Node]:
    """Return the graph with each of ``SIZES`` replaced by a capacity, and the unused rows kept out of every result."""
    b, done = Builder(), dict[Node, Node]()
    for node in walk(outputs):
        inputs, attrs = [done[each] for each in node.inputs], node.attrs
        if any(size in bounds for each in node.inputs for size in each.shape):
            inputs, attrs = _within_bounds(b, node, inputs, bounds)
        shape = tuple(bounds[size].capacity if size in bounds else size for size in node.shape)
        done[node] = b.node(node.op, inputs, shape, node.dtype, **attrs) if node.op != Op.WEIGHT else node
    return [done[node] for node in outputs]


def _within_bounds(
    b: Builder, node: Node, inputs: list[Node], bounds: Mapping[int, Bounds]
) -> tuple[list[Node], dict[str, Any]]:
    """Return the inputs and attributes with which a node that reads along a cache ignores its other rows."""
    attrs, source = node.attrs, node.inputs[0].shape
    last = bounds.get(source[-1]) if source else None
    if node.op == Op.ATTENTION and (rows := bounds.get(node.inputs[1].shape[2])):
        inputs[3] = rows.length(b)
        return (inputs, attrs) if rows.visible is None else _without_first_rows(b, inputs, attrs, rows)
    if node.op == Op.MATMUL and last:
        return [last.filled(b, each, 0) for each in inputs], attrs
    if node.op == Op.REDUCE and last and "softmax" in attrs:  # A mean would hide the size in a scalar.
        return [last.filled(b, inputs[0], -inf if attrs["kind"] == "max" else 0)], attrs
    if node.op == Op.TOP_K and last and last.visible is None:
        return [inputs[0], last.length(b)], attrs
    if node.op in (Op.TAKE, Op.TAKE_ALONG):
        rows = bounds.get(source[attrs["axis"]])
        if rows is None or (rows.visible is None and mx.issubdtype(inputs[1].dtype, mx.unsignedinteger)):
            return inputs, attrs  # A negative index would count from the end of the buffer.
    if keeps_rows(node, bounds):
        return inputs, attrs
    raise Unsupported(f"{node.op} along the length of a cache")


def _without_first_rows(
    b: Builder, inputs: list[Node], attrs: dict[str, Any], rows: Bounds
) -> tuple[list[Node], dict[str, Any]]:
    """Mask the keys of an attention that lie before the visible ones."""
    q, k, v, length, *rest = inputs
    mask = b.broadcast(rows.are_visible(b), (*q.shape[:3], k.shape[2]))
    if attrs["masked"]:
        own, *rest = rest
        source = unbroadcast(own)  # Attention then sees how small the mask is.
        source = source if source.shape[-1:] == own.shape[-1:] else own
        hidden = False if own.dtype == mx.bool_ else -inf
        mask = b.broadcast(b.map("where", b.broadcast(rows.are_visible(b), source.shape), source, hidden), own.shape)
    return [q, k, v, length, mask, *rest], attrs | {"masked": True}


def keeps_rows(node: Node, bounds: Container[int]) -> bool:
    """Say whether each row of the result depends on that row of the inputs alone."""
    source = node.inputs[0].shape

    def places(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(size, prod(shape[:axis])) for axis, size in enumerate(shape) if size in bounds]

    match node.op:
        case Op.MAP | Op.CAST | Op.BROADCAST | Op.TRANSPOSE | Op.CACHE_WRITE | Op.MATMUL:
            return True
        case Op.RESHAPE:
            return places(source) == places(node.shape)
        case Op.SLICE:
            spans = zip(source, node.shape, node.attrs["steps"], strict=True)
            return all(before == after and step == 1 for before, after, step in spans if before in bounds)
        case Op.CONCATENATE | Op.TAKE:
            along = node.inputs if node.op == Op.CONCATENATE else node.inputs[:1]
            return all(each.shape[node.attrs["axis"]] not in bounds for each in along)
        case Op.REDUCE | Op.DEQUANTIZE:
            return source[-1] not in bounds
    return False
