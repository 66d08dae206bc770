"""Turn the graph of a batch into that of one sequence, if it shows that the sequences never meet.

Launches are planned for one sequence, and kernels do that work for each, on rows that follow each other. An axis of
``SEQUENCES * n`` is taken as ``n`` for each sequence in turn. Eager launches run the batch's own nodes.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from backend_cuda.compiler.frontend.token_axis import SEQUENCES
from backend_cuda.compiler.ir.builder import resized
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.compiler.prompt import sizes

Wholes = dict[Node, Node]
"""For each node that differs from sequence to sequence, the node of the whole batch."""


def one_sequence(outputs: Sequence[Node]) -> tuple[list[Node], Wholes]:
    """Raise ``Unsupported`` if sequences may meet, or if their number is used."""
    parts: dict[Node, Node] = {}
    for node in walk(outputs):
        axis, axes = batch_axis(node), list(map(batch_axis, node.inputs))
        if (counted := sizes.counted_scalar(node)) and counted.factor % SEQUENCES == 0:
            raise Unsupported("the model computes with the number of tokens as a value")
        if axis is None and all(each is None for each in axes):
            continue
        if axis is None or not _keeps_apart(node, axis, axes):
            raise Unsupported(f"{node.attrs.get('name', node.op)} along the sequences of a batch")
        shape = resized(node.shape, axis, node.shape[axis] // SEQUENCES)
        parts[node] = replace(node, inputs=tuple(parts.get(each, each) for each in node.inputs), shape=shape)
    if not parts:
        raise Unsupported("a batch that is not read")
    return [parts.get(node, node) for node in outputs], {part: node for node, part in parts.items()}


def batch_axis(node: Node) -> int | None:
    axes = [axis for axis, size in enumerate(node.shape) if size % SEQUENCES == 0]
    if len(axes) > 1 or (axes and node.shape[axes[0]] % SEQUENCES**2 == 0):
        raise Unsupported("an array for each pair of sequences")
    return axes[0] if axes else None


def _keeps_apart(node: Node, axis: int, axes: list[int | None]) -> bool:
    """Say whether each sequence of the node depends on that sequence of its inputs alone, and in the same way."""
    last, are_alike = len(node.shape) - 1, all(each == axis for each in axes)
    match node.op:
        case Op.INPUT | Op.MAP | Op.CAST | Op.BROADCAST | Op.TRANSPOSE | Op.RESULT:
            return True
        case Op.RESHAPE:
            return axes[0] is not None and prod(node.shape[:axis]) == prod(node.inputs[0].shape[: axes[0]])
        case Op.SLICE:
            return are_alike and node.shape[axis] == node.inputs[0].shape[axis] and node.attrs["steps"][axis] == 1
        case Op.CONCATENATE | Op.TAKE_ALONG | Op.PUT_ALONG:
            return are_alike and node.attrs["axis"] != axis
        case Op.TAKE:
            return axes[0] != node.attrs["axis"]
        case Op.REDUCE | Op.ARGSORT | Op.DEQUANTIZE:
            return are_alike and axis < last
        case Op.MATMUL:
            return are_alike if axis < last - 1 else axes == [last - 1, None]
        case Op.QMM | Op.GATHER_QMM:
            return axis == 0 and all(each is None for each in axes[1 + (node.op == Op.GATHER_QMM) :])
        case Op.ATTENTION:
            return axis < 2 and axes[:3] == [axis] * 3 and not (node.attrs["sinks"] and axis)
        case Op.DELTA_SCAN:
            return axis == 0 and are_alike
        case Op.CALL:
            return node.attrs["any_length"] and axes[:1] == [axis] and node.shape[axis] == node.inputs[0].shape[axis]
    return False
