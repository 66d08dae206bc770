"""Rewrite a graph into the ops that phases are made of.

Products are left to ``products``. A ``fetch`` becomes ``assign``, then ``fill``.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import gcd, prod

from backend_cuda.compiler.ir.builder import Builder, resized
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.passes import products
from backend_cuda.runtime.probe import Gpu

_FEW_PLACES = 12


def prepare(outputs: Sequence[Node], gpu: Gpu) -> list[Node]:
    """Return a copy of the graph, which later stages may change."""
    b, copies = Builder(), dict[Node, Node]()
    for node in walk(outputs):
        inputs = [copies[each] for each in node.inputs]
        if node.op == Op.WEIGHT:
            copies[node] = node
        elif node.op in (Op.QMM, Op.GATHER_QMM):
            copies[node] = products.quantized(b, node, inputs, gpu)
        elif node.op == Op.MATMUL:
            copies[node] = products.dense(b, inputs[0], inputs[1], gpu)
        elif node.op == Op.FETCH:
            tickets = b.node(Op.ASSIGN, inputs, node.shape, node.dtype)
            copies[node] = b.node(Op.FILL, (tickets, inputs[1]), node.shape, node.dtype)
        elif node.op == Op.SLICE:
            copies[node] = _slice(b, inputs[0], node.attrs["starts"], node.attrs["steps"], node.shape)
        elif node.op == Op.TAKE and inputs[1].op == Op.SCALAR:
            (x, index), axis = inputs, node.attrs["axis"]
            at = min(max(index.attrs["value"] + x.shape[axis] * (index.attrs["value"] < 0), 0), x.shape[axis] - 1)
            row = _slice(b, x, resized((0,) * len(x.shape), axis, at), (1,) * len(x.shape), resized(x.shape, axis, 1))
            copies[node] = b.reshape(row, node.shape)
        elif node.op == Op.RESHAPE:
            copies[node] = b.reshape(inputs[0], node.shape)
        else:
            copies[node] = b.node(node.op, inputs, node.shape, node.dtype, **node.attrs)
    return [copies[node] for node in outputs]


def stacked_rows(output: Node) -> Sequence[Node]:
    """Return parts that lie one after another in an output, so that each can be written straight to its place.

    Rows that were only cut out of one array, in order, stay together.
    """
    if output.op != Op.CONCATENATE or output.attrs["axis"]:
        return [output]
    b, parts = Builder(), list[Node]()
    for (source, _), run in groupby(enumerate(output.inputs), lambda each: _row_of(each[1], each[0])):
        (_, row), *others = run
        parts.append(b.cut(source, 0, _row_of(row, 0)[1], 1 + len(others)) if others else row)
    sizes = [prod(part.shape) * part.dtype.size for part in parts]
    is_aligned = all(start % gcd(size, 16) == 0 for start, size in zip(accumulate(sizes), sizes[1:], strict=False))
    return parts if is_aligned else [output]


def _row_of(node: Node, position: int) -> tuple[Node, int]:
    """Return the array that ``node`` is one row of, and how far that row's number is past ``position``."""
    cut = node.inputs[0] if node.op == Op.RESHAPE else node
    if cut.op == Op.SLICE and cut.shape == (1, *cut.inputs[0].shape[1:]) and set(cut.attrs["steps"]) == {1}:
        return cut.inputs[0], cut.attrs["starts"][0] - position
    return node, -position


def _slice(b: Builder, x: Node, starts: tuple[int, ...], steps: Sequence[int], shape: tuple[int, ...]) -> Node:
    """Look through a concatenation, so that a convolution's newest tap is seen to be the product before it.

    One row of a stacked input becomes an input at an ``offset``, so that the layers which read them share their code.
    A sort of which only one ``end`` is read stops there.
    """
    if x.op == Op.INPUT and shape == (1, *x.shape[1:]) and set(steps) == {1}:
        offset = x.attrs.get("offset", 0) + starts[0] * prod(shape) * x.dtype.size
        return b.node(Op.INPUT, (), shape, x.dtype, slot=x.attrs["slot"], offset=offset)
    if x.op == Op.ARGSORT and steps[-1] == 1 and 64 < x.shape[-1] <= 512:
        end = min(starts[-1] + shape[-1], starts[-1] - x.shape[-1], key=abs)
        x = b.node(Op.ARGSORT, x.inputs, x.shape, x.dtype, end=end) if abs(end) <= _FEW_PLACES else x
    if x.op == Op.CONCATENATE and steps[axis := x.attrs["axis"]] == 1:
        start = starts[axis]
        for part in x.inputs:
            if 0 <= start <= part.shape[axis] - shape[axis]:
                return _slice(b, part, resized(starts, axis, start), steps, shape)
            start -= part.shape[axis]
    return b.slice(x, starts, steps, shape)
