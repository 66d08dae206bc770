"""The axis of a KV cache whose length changes at every step.

A trace gives that axis a size that no real axis has, which shows where it goes. Python code that uses the size, and
any op whose result would depend on the unused rows, make the step ``Unsupported``.
"""

import sys
from collections.abc import Container, Mapping, Sequence
from math import inf, prod
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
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


class _Hidden:
    """Stands for a cache's length in ``array.shape``. It may be unpacked, and compared with itself."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, _Hidden) and other._size == self._size) or self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("the model uses the length of a cache in Python")

    __bool__ = __index__ = __hash__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __truediv__ = __mod__ = _refuse


def _shape(array: mx.array, caller: FrameType) -> tuple[Any, ...]:
    shape = true_shape(array)
    if not shape or max(shape) < token_axis.SEQUENCES:
        return shape
    return tuple(_Hidden(size) if size in SIZES else token_axis.as_seen_by(caller, size) for size in shape)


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


def only_attention_reduces(outputs: Sequence[Node]) -> bool:
    """Say whether a kernel can compute all that is as long as a cache row by row, where attention reads it."""
    inline = (Op.INPUT, Op.IOTA, Op.CACHE_WRITE, Op.MAP, Op.CAST, Op.DEQUANTIZE, *LAYOUT)
    for node in walk(outputs):
        is_long = any(size in SIZES for each in (node, *node.inputs) for size in each.shape)
        if is_long and node.op not in (*inline, Op.ATTENTION):
            return False
    return True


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
    for node in outputs:
        if node.op != Op.CACHE_WRITE and any(size in bounds for size in node.shape):
            raise Unsupported("a result as long as a cache")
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
