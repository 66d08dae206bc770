"""Which of a row kernel's values are kept: by a launch of their own, as further outputs, or in shared memory."""

from collections.abc import Container, Sequence

from backend_cuda.compiler.ir.analysis import LAYOUT, reduced_length
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.prompt import sizes
from backend_cuda.compiler.prompt.fusions import Readers

_COSTLY = ("sin", "cos", "power")


def tables(nodes: Sequence[Node], stored: Container[Node]) -> list[Node]:
    """Return the costly values that many elements share, such as RoPE's. One launch makes them for all layers."""
    found = []
    for node in nodes:
        if node.op == Op.BROADCAST and node not in stored:
            source = sizes.same_rows(node.inputs[0])
            if source not in stored and source.attrs.get("name") in _COSTLY and _is_storable(source):
                found.append(source)
    return list(dict.fromkeys(found))


def needed_later(computed: Sequence[Node], targets: Sequence[Node], readers: Readers) -> list[Node]:
    """Return what later launches would otherwise compute again. The residual stream is the usual case."""
    inside = {*computed, *targets}
    waiting = [node for node in computed if any(reader not in inside for reader in readers[node])]
    found = []
    while waiting:
        node = waiting.pop()
        if node not in inside or node in targets or node in found or not sizes.varying_axes(node):
            continue
        if _is_storable(node) and not _is_free(node):
            found.append(node)
        else:
            waiting += node.inputs
    return found


def worth_sharing(computed: Sequence[Node]) -> list[Node]:
    """Return what a long reduction reads, if the kernel computes it. A norm reads it again to scale it."""
    inside, found = set(computed), []
    for node in filter(reduced_length, computed):
        source = node.inputs[0]
        while source in inside and source.inputs and _is_free(source):
            source = source.inputs[0]
        axis = sizes.token_axis_of(source)
        if source in inside and axis is not None and axis < len(source.shape) - 1:
            found.append(source)
    return found


def unstorable(node: Node) -> Unsupported:
    return Unsupported(f"{node.op} that gives a few more or fewer rows than there are tokens")


def _is_storable(node: Node) -> bool:
    return bool(node.inputs) and sizes.token_axis_of(node) is not None


def _is_free(node: Node) -> bool:
    """Say whether a reader may as well redo the node: storing it would save no load."""
    if node.op in LAYOUT:
        return node.inputs[0].op != Op.ARGSORT
    widens = node.op == Op.CAST and node.dtype.size >= node.inputs[0].dtype.size
    return widens or node.attrs.get("name") in ("square", "negative", "abs")
