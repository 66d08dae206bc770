"""Rules that join a prompt's small unquantized products. A layer's LoRA adapters then share two launches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.prompt import sizes
from backend_cuda.compiler.prompt.fusions import stored_matrix
from backend_cuda.ops import thin
from backend_cuda.ops.formats import FLOATS
from backend_cuda.ops.thin import ThinProducts
from backend_cuda.runtime.probe import Gpu

MAX_MATRICES = 16
"""In one launch. Each block looks through them in turn for its own."""


class Thin(NamedTuple):
    """One launch. Its ``members`` all read ``x``, or else ``x`` and its neighbours in an earlier launch's output."""

    op: ThinProducts
    members: list[Node]
    weights: list[Node]
    x: Node
    is_chained: bool


def find_thin(nodes: Sequence[Node], gpu: Gpu) -> list[Thin]:
    """Return the launches of the products that read other nodes, and then of those that read these."""
    found: list[Thin] = []
    waiting = [node for node in nodes if _suits(node, gpu)]
    placed: dict[Node, tuple[int, int]] = {}
    """Each product's launch, and its first column in that launch's output."""
    while waiting:
        siblings, unplaced = defaultdict[Any, list[Node]](list), set(waiting)
        for node in waiting:
            if (x := _activations(node)) not in unplaced:
                siblings[placed[x][0] if x in placed else x, node.dtype, node.inputs[0].shape[-1]].append(node)
        for members in siblings.values():
            for start in range(0, len(members), MAX_MATRICES):
                launch = _launch(members[start : start + MAX_MATRICES], placed, found)
                for member, column in zip(launch.members, launch.op.columns, strict=False):
                    placed[member] = len(found), column
                found.append(launch)
        waiting = [node for node in waiting if node not in placed]
    return found


def _suits(node: Node, gpu: Gpu) -> bool:
    if node.op != Op.MATMUL or len(node.shape) != 2 or sizes.token_axis_of(node) != 0:
        return False
    x, weights = node.inputs[0], stored_matrix(node)
    is_plain = weights.op == Op.WEIGHT and sizes.rows_per_token(node) == 1 and x.dtype == node.dtype
    is_typed = weights.dtype in (node.dtype, mx.bfloat16)
    return is_plain and is_typed and thin.suits(weights.dtype, x.shape[-1], node.shape[-1], gpu)


def _activations(product: Node) -> Node:
    """The kernel rounds x to half precision as it loads."""
    x = sizes.same_rows(product.inputs[0])
    rounds = x.op == Op.CAST and x.dtype != mx.float32 and x.inputs[0].dtype in FLOATS
    return sizes.same_rows(x.inputs[0]) if rounds else x


def _launch(members: list[Node], placed: dict[Node, tuple[int, int]], earlier: Sequence[Thin]) -> Thin:
    x, k = _activations(members[0]), members[0].inputs[0].shape[-1]
    pitch, columns = k, (0,) * len(members)
    if x in placed:
        pitch = earlier[placed[x][0]].op.columns[-1]
        columns = tuple(placed[_activations(member)][1] for member in members)
    weights, widths = list(map(stored_matrix, members)), tuple(member.shape[-1] for member in members)
    op = ThinProducts(x.dtype, weights[0].dtype, k, pitch, columns, widths, is_wide=members[0].dtype == mx.float32)
    return Thin(op, members, weights, x, is_chained=x in placed)
