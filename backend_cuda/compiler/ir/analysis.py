"""Facts about nodes that the passes, the schedulers and the code generator all need."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from backend_cuda.compiler.ir.graph import Node, Op

LEAVES = (Op.INPUT, Op.INTEGER, Op.WEIGHT, Op.POOL, Op.SCALAR, Op.IOTA)
"""Ops with no inputs."""
VIEWS = (Op.RESHAPE, Op.BROADCAST, Op.TRANSPOSE)
"""Ops that show all of their input at other coordinates."""
LAYOUT = (*VIEWS, Op.SLICE)
"""Ops that only change coordinates."""

MAX_UNROLLED_REDUCTION = 16
"""Reductions up to this length are unrolled where they are read: a sum over a token's experts, or a convolution."""
MAX_UNROLLED_MATMUL = 32
"""The same for products, whose short axis is LoRA's rank."""


def size(node: Node) -> int:
    return prod(node.shape)


def size_in_bytes(node: Node) -> int:
    return size(node) * node.dtype.size


def unbroadcast(node: Node) -> Node:
    """Return a broadcast's input, or any other node as it is."""
    return node.inputs[0] if node.op == Op.BROADCAST else node


def reduced_length(node: Node) -> int:
    """Return the length of the axis that the node reduces in a loop of its own, or 0."""
    if node.op not in (Op.REDUCE, Op.MATMUL):
        return 0
    length = node.inputs[0].shape[-1]
    max_unrolled = MAX_UNROLLED_MATMUL if node.op == Op.MATMUL else MAX_UNROLLED_REDUCTION
    return length if length > max_unrolled else 0


def ancestors(roots: Sequence[Node], stop: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the nodes behind ``roots`` once each, readers first, without going past those that ``stop``."""
    seen, stack = set(roots), list(reversed(roots))
    while stack:
        node = stack.pop()
        yield node
        if not stop(node):
            fresh = [each for each in dict.fromkeys(node.inputs) if each not in seen]
            seen.update(fresh)
            stack.extend(reversed(fresh))
