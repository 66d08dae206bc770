"""Tell a program that is wrong from one that only rounds differently.

Rounding errors grow from layer to layer, in some models until the logits are unrelated. But they grow gradually. So
each layer's new cache entries are compared in turn, then the results, and only a sudden jump is a disagreement.
"""

from collections.abc import Sequence
from math import inf

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Node, walk

TOLERANCE, HALF_TOLERANCE = 0.02, 0.1
"""A distance that is never a jump, in float32 and where any value is in half precision."""
GROWTH = 8
"""How many times the largest distance so far the next may be."""
UNRELATED = 2.0
"""The most that two vectors of one length can be apart. It bounds what follows a choice, which rounding can flip."""

Stage = Sequence[mx.array]

_TINY = 1e-30
_MAX_UNMATCHED = 0.25


def agree(outputs: Sequence[Node], ours: Sequence[Stage], real: Sequence[Stage]) -> bool:
    """``outputs`` are the program's graph. Each side has a stage for each cache, and last the results."""
    nodes, largest = walk(outputs), 0.0
    tolerance = HALF_TOLERANCE if any(node.dtype in (mx.float16, mx.bfloat16) for node in nodes) else TOLERANCE
    before_any_choice = min(1, len(real) - 1) if _chooses(nodes) else len(real)
    for i, (got, wanted) in enumerate(zip(ours, real, strict=True)):
        found = distance(got, wanted)
        if found > (max(tolerance, GROWTH * largest) if i < before_any_choice else UNRELATED):
            return False
        largest = max(largest, found)
    return True


def _chooses(nodes: Sequence[Node]) -> bool:
    """Say whether an integer comes from floats, as the choice of an expert does."""
    rounded: set[Node] = set()
    for node in nodes:
        if mx.issubdtype(node.dtype, mx.floating) or not rounded.isdisjoint(node.inputs):
            if mx.issubdtype(node.dtype, mx.integer):
                return True
            rounded.add(node)
    return False


def distance(got: Stage, wanted: Stage) -> float:
    """Return how far apart the floats are, all taken as one vector, as a share of its length."""
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return inf
    pairs = [pair for pair in zip(got, wanted, strict=True) if mx.issubdtype(pair[0].dtype, mx.floating)]
    if not pairs:
        return 0.0
    a, b = (mx.concatenate([x.astype(mx.float32).flatten() for x in side]) for side in zip(*pairs, strict=True))
    finite = mx.isfinite(a), mx.isfinite(b)
    a, b = (mx.where(finite[0] & finite[1], each, 0) for each in (a, b))
    largest = mx.maximum(mx.abs(b).max(), _TINY)  # Squares of the values themselves could overflow.
    error, length = (mx.square(each / largest).sum() for each in (a - b, b))
    is_unmatched = (finite[0] != finite[1]).mean() > _MAX_UNMATCHED
    return float(mx.where(is_unmatched, inf, mx.sqrt(error / mx.maximum(length, 1))).item())
