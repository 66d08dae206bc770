"""Find where a model takes the largest or the smallest values along a cache, as sparse attention does."""

from collections.abc import Mapping
from functools import partial

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.frontend.integers import is_at_least
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.compiler.passes.rewrite import Rule, rewrite

_MOST = token_axis.TOKENS // 2
"""A longer slice has a size that stands for a length."""


def find(outputs: list[Node], slots: Mapping[int, int]) -> list[Node]:
    """``slots`` has the integer that each cache's size stands for. This narrows the trace's scope."""
    if not any(node.op == Op.ARGSORT and node.shape[-1] in slots for node in walk(outputs)):
        return outputs
    return rewrite(outputs, [Rule(Op.SLICE, partial(_end_of_partition_to_top_k, slots=slots))])


def _end_of_partition_to_top_k(b: Builder, node: Node, slots: Mapping[int, int]) -> Node | None:
    """Only ``argpartition`` is lowered to a sort along a cache, and it promises no order within either part."""
    [order], start, count = node.inputs, node.attrs["starts"][-1], node.shape[-1]
    if order.op != Op.ARGSORT or (size := order.shape[-1]) not in slots or order.shape[:-1] != node.shape[:-1]:
        return None
    if set(node.attrs["steps"]) != {1} or start not in (0, size - count) or count > _MOST:
        return None
    if not is_at_least(slots[size], count):
        raise Unsupported("a top-k of more rows than a cache has")
    return b.node(Op.TOP_K, (order.inputs[0], b.scalar(size, mx.int32)), node.shape, mx.uint32, largest=start > 0)
