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
from backend_cuda.compiler.ir.analysis import LAYOUT
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk

SIZES = range(10_000_019, 10_001_019)
"""One for each set of caches that have the same length."""

true_shape = mx.array.shape.__get__
_true_len = mx.array.__len__


class Bounds(NamedTuple):
    capacity: int
    slot: int
    """The integer that counts the rows in use."""


class _Lengths(threading.local):
    def __init__(self) -> None:
        self.by_size: dict[int, TracedInt] = {}


_lengths = _Lengths()


def set_length(size: int, length: TracedInt) -> None:
    """Have ``array.shape`` give ``length`` in place of ``size``, until :func:`forget_lengths`."""
    _lengths.by_size[size] = length


def forget_lengths() -> None:
    _lengths.by_size.clear()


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

    def length(size: int) -> Node:
        return b.node(Op.INTEGER, (), (), mx.int32, slot=bounds[size].slot)

    def filled(x: Node, size: int, value: float) -> Node:
        return b.map("where", b.compare("less", b.positions(x.shape, len(x.shape) - 1), length(size)), x, value)

    for node in walk(outputs):
        inputs, attrs = [done[each] for each in node.inputs], node.attrs
        if any(size in bounds for each in node.inputs for size in each.shape):
            last = node.inputs[0].shape[-1]
            if node.op == Op.ATTENTION and (size := node.inputs[1].shape[2]) in bounds:
                inputs[3] = length(size)
            elif node.op == Op.MATMUL and last in bounds:
                inputs = [filled(each, last, 0) for each in inputs]
            elif (
                node.op == Op.REDUCE and last in bounds and "softmax" in attrs
            ):  # A mean would hide the size in a scalar.
                inputs = [filled(inputs[0], last, -inf if attrs["kind"] == "max" else 0)]
            elif not keeps_rows(node, bounds):
                raise Unsupported(f"{node.op} along the length of a cache")
        shape = tuple(bounds[size].capacity if size in bounds else size for size in node.shape)
        done[node] = b.node(node.op, inputs, shape, node.dtype, **attrs) if node.op != Op.WEIGHT else node
    return [done[node] for node in outputs]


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
