"""Rewrite a graph into the ops that phases are made of.

Quantized products become ``matvec``: inputs ``x [items, columns, k]`` in a tensor core's type, the matrix of each
item, and the packed weights. Each row of the result takes ``terms`` columns. A ``fetch`` becomes ``assign``, then
``fill``.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import gcd, prod

import mlx.core as mx

from backend_cuda.ops.plan import tensor_terms
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step.builder import Builder, resized
from backend_cuda.step.graph import Node, walk

MOST_COLUMNS = 32
_FEW_PLACES = 12
_F16_ROOM = 2.0**14


def prepare(outputs: Sequence[Node], gpu: Gpu) -> list[Node]:
    """Return a copy of the graph, which later stages may change."""
    b, copies = Builder(), dict[Node, Node]()
    for node in walk(outputs):
        inputs = [copies[each] for each in node.inputs]
        if node.op == "weight":
            copies[node] = node
        elif node.op == "qmm":
            x, *packed = inputs
            product = _product(b, node, b.reshape(x, (1, *x.shape)), b.iota(1), packed, gpu)
            copies[node] = b.reshape(product, node.shape)
        elif node.op == "gather_qmm":
            copies[node] = _product(b, node, inputs[0], inputs[1], inputs[2:], gpu)
        elif node.op == "fetch":
            tickets = b.node("assign", inputs, node.shape, node.dtype)
            copies[node] = b.node("fill", (tickets, inputs[1]), node.shape, node.dtype)
        elif node.op == "slice":
            copies[node] = _slice(b, inputs[0], node.attrs["starts"], node.attrs["steps"], node.shape)
        elif node.op == "take" and inputs[1].op == "scalar":
            (x, index), axis = inputs, node.attrs["axis"]
            at = min(max(index.attrs["value"] + x.shape[axis] * (index.attrs["value"] < 0), 0), x.shape[axis] - 1)
            row = _slice(b, x, resized((0,) * len(x.shape), axis, at), (1,) * len(x.shape), resized(x.shape, axis, 1))
            copies[node] = b.reshape(row, node.shape)
        elif node.op == "reshape":
            copies[node] = b.reshape(inputs[0], node.shape)
        else:
            copies[node] = b.node(node.op, inputs, node.shape, node.dtype, **node.attrs)
    return [copies[node] for node in outputs]


def stacked_rows(output: Node) -> Sequence[Node]:
    """Return parts that lie one after another in an output, so that each can be written straight to its place.

    Rows that were only cut out of one array, in order, stay together.
    """
    if output.op != "concatenate" or output.attrs["axis"]:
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
    cut = node.inputs[0] if node.op == "reshape" else node
    if cut.op == "slice" and cut.shape == (1, *cut.inputs[0].shape[1:]) and set(cut.attrs["steps"]) == {1}:
        return cut.inputs[0], cut.attrs["starts"][0] - position
    return node, -position


def _slice(b: Builder, x: Node, starts: tuple[int, ...], steps: Sequence[int], shape: tuple[int, ...]) -> Node:
    """Look through a concatenation, so that a convolution's newest tap is seen to be the product before it.

    One row of a stacked input becomes an input at an ``offset``, so that the layers which read them share their code.
    A sort of which only one ``end`` is read stops there.
    """
    if x.op == "input" and shape == (1, *x.shape[1:]) and set(steps) == {1}:
        offset = x.attrs.get("offset", 0) + starts[0] * prod(shape) * x.dtype.size
        return b.node("input", (), shape, x.dtype, slot=x.attrs["slot"], offset=offset)
    if x.op == "argsort" and steps[-1] == 1 and 64 < x.shape[-1] <= 512:
        end = min(starts[-1] + shape[-1], starts[-1] - x.shape[-1], key=abs)
        x = b.node("argsort", x.inputs, x.shape, x.dtype, end=end) if abs(end) <= _FEW_PLACES else x
    if x.op == "concatenate" and steps[axis := x.attrs["axis"]] == 1:
        start = starts[axis]
        for part in x.inputs:
            if 0 <= start <= part.shape[axis] - shape[axis]:
                return _slice(b, part, resized(starts, axis, start), steps, shape)
            start -= part.shape[axis]
    return b.slice(x, starts, steps, shape)


def _product(b: Builder, node: Node, x: Node, matrices: Node, packed: Sequence[Node], gpu: Gpu) -> Node:
    (items, rows, k), format, transpose = x.shape, node.attrs["format"], node.attrs.get("transpose", True)
    x = x if x.dtype in (mx.float16, mx.bfloat16) else b.cast(x, mx.float32)
    terms, shape = tensor_terms(x.dtype, gpu), (items, rows, node.shape[-1])
    count = packed[0].shape[0] if len(packed[0].shape) == 3 else 1
    matrices = b.map("minimum", b.cast(matrices, mx.uint32), count - 1)
    if not transpose or rows * max(terms, 1) > MOST_COLUMNS:
        picked = [b.take(b.reshape(each, (count, *each.shape[-2:])), matrices, 0) for each in packed]
        dense_shape = (*picked[1].shape[:2], picked[1].shape[2] * format.group_size)
        dense = b.node("dequantize", picked, dense_shape, mx.float32, format=format)
        return b.cast(b.matmul(b.cast(x, mx.float32), dense if transpose else b.swap(dense, 1, 2)), node.dtype)

    def matvec(columns: Node, dtype: mx.Dtype) -> Node:
        return b.node("matvec", (columns, matrices, *packed), shape, dtype, format=format, terms=max(terms, 1))

    def in_terms(values: Node, dtype: mx.Dtype) -> Node:
        high = b.cast(values, dtype)
        if terms == 1:
            return high
        low = b.cast(b.map("subtract", values, b.cast(high, mx.float32)), dtype)
        both = b.concatenate([b.reshape(each, (items, rows, 1, k)) for each in (high, low)], 2)
        return b.reshape(both, (items, 2 * rows, k))

    if not terms:
        return matvec(x, node.dtype)
    x = b.cast(x, mx.float32)
    if gpu.arch >= 80:
        return matvec(in_terms(x, mx.bfloat16), node.dtype)
    # sm_75 multiplies only float16, so bring each row into its range.
    largest = b.map("maximum", b.reduce("max", b.map("abs", x)), 1e-30)
    scaled = b.map("multiply", x, b.map("divide", b.broadcast(b.scalar(_F16_ROOM, mx.float32), largest.shape), largest))
    product = matvec(in_terms(scaled, mx.float16), mx.float32)
    return b.cast(b.map("multiply", product, b.map("multiply", largest, 1 / _F16_ROOM)), node.dtype)
