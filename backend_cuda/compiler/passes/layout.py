"""Rewrite rules for reshapes and slices."""

from backend_cuda.compiler.ir.analysis import size_in_bytes
from backend_cuda.compiler.ir.builder import Builder, resized
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.tuning import megakernel as tuning


def is_one_row(node: Node) -> bool:
    """Say whether the node is ``x[i : i + 1]``."""
    return node.op == Op.SLICE and node.shape == (1, *node.inputs[0].shape[1:]) and set(node.attrs["steps"]) == {1}


def merge_reshapes(b: Builder, node: Node) -> Node:
    """Other rules end in a reshape, which may now meet another."""
    return b.reshape(node.inputs[0], node.shape)


def constant_take_to_slice(b: Builder, node: Node) -> Node | None:
    (x, index), axis = node.inputs, node.attrs["axis"]
    if index.op != Op.SCALAR:
        return None
    position, length = index.attrs["value"], x.shape[axis]
    if position < 0:
        position += length
    position = min(max(position, 0), length - 1)
    return b.reshape(b.cut(x, axis, position, 1), node.shape)


def row_of_input_to_offset(b: Builder, node: Node) -> Node | None:
    """One row of a stacked input becomes an input at an ``offset``, so the layers that read them share their code."""
    [x] = node.inputs
    if x.op != Op.INPUT or not is_one_row(node):
        return None
    offset = x.attrs.get("offset", 0) + node.attrs["starts"][0] * size_in_bytes(node)
    return b.node(Op.INPUT, (), node.shape, x.dtype, slot=x.attrs["slot"], offset=offset)


def end_of_sort_to_top_k(b: Builder, node: Node) -> Node | None:
    """A sort of which only one ``end`` is read stops there: after the first ``end`` places, or the last ``-end``."""
    [x], starts, steps = node.inputs, node.attrs["starts"], node.attrs["steps"]
    if x.op != Op.ARGSORT or steps[-1] != 1 or x.shape[-1] not in tuning.TOP_K_ROW_LENGTHS:
        return None
    from_start, from_end = starts[-1] + node.shape[-1], x.shape[-1] - starts[-1]
    if min(from_start, from_end) > tuning.MAX_TOP_K:
        return None
    end = from_start if from_start <= from_end else -from_end
    return b.slice(b.node(Op.ARGSORT, x.inputs, x.shape, x.dtype, end=end), starts, steps, node.shape)


def slice_through_concatenate(b: Builder, node: Node) -> Node | None:
    """Slice the one part that is read, so that a convolution's newest tap is seen to be the product before it."""
    [x], starts, steps = node.inputs, node.attrs["starts"], node.attrs["steps"]
    if x.op != Op.CONCATENATE or steps[x.attrs["axis"]] != 1:
        return None
    axis = x.attrs["axis"]
    start = starts[axis]
    for part in x.inputs:
        if 0 <= start <= part.shape[axis] - node.shape[axis]:
            return b.slice(part, resized(starts, axis, start), steps, node.shape)
        start -= part.shape[axis]
    return None


def cast_before_broadcast(b: Builder, node: Node) -> Node | None:
    """Attention then sees how small a mask is."""
    [x] = node.inputs
    return b.broadcast(b.cast(x.inputs[0], node.dtype), node.shape) if x.op == Op.BROADCAST else None
