"""The rules for what shares a phase of the megakernel. Its scheduler asks them about each node, inputs first.

An *anchor* is a node that needs a phase of its own, so its readers come one *level* later. Elementwise ops on its
result join that phase as its *epilogue*. Anything else is computed by its first readers, which costs no level, and a
small side phase may store it for later ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import LAYOUT, LEAVES, ancestors, reduced_length, size, size_in_bytes
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.tuning import megakernel as tuning

HEAVY = (Op.GEMV, Op.ATTENTION, Op.DELTA_STATE, Op.TOP_K, Op.GROUPS, Op.ASSIGN, Op.FILL)
"""Ops that have a kernel of their own, rather than generated code."""
_ELEMENTWISE = (Op.MAP, Op.CAST, Op.RESHAPE)


@dataclass
class Facts:
    """What is known of the nodes that have been scheduled."""

    level: dict[Node, int] = field(default_factory=dict)
    """How many phases must run, one after another, before the node can be read."""
    heavy_level: dict[Node, int] = field(default_factory=dict)
    """The same, up to the last heavy phase among them."""
    varying: set[Node] = field(default_factory=set)
    """The nodes that change from step to step."""
    anchor_of: dict[Node, Node] = field(default_factory=dict)
    """For each anchor and each node of its epilogue."""
    staging_copies: set[Node] = field(default_factory=set)
    """The anchors that only store a GEMV's activations."""

    def cost(self, node: Node) -> int:
        """Estimate the instructions that compute all of ``node`` from stored values."""
        total = 0
        for each in ancestors([node], self.anchor_of.__contains__):
            if each in self.anchor_of or each.op in LEAVES or each.op in LAYOUT:
                continue
            length = each.inputs[0].shape[-1] if each.op in (Op.REDUCE, Op.MATMUL, Op.ARGSORT) else 1
            instructions = tuning.MAP_COSTS.get(each.attrs.get("name", ""), tuning.DEFAULT_COST)
            total += min(size(each), size(node)) * length * instructions
        return total


def without_reshapes(node: Node) -> Node:
    while node.op == Op.RESHAPE:
        [node] = node.inputs
    return node


# Which nodes are anchors


def always(facts: Facts, node: Node) -> bool:
    return True


def large_reduction(facts: Facts, node: Node) -> bool:
    return size(node.inputs[0]) > (tuning.SMALL_VALUE if reduced_length(node) else tuning.MAX_UNROLLED_ELEMENTS)


def large_sort(facts: Facts, node: Node) -> bool:
    length = node.shape[-1]
    return length > tuning.MAX_INLINE_SORT or size(node) // length >= tuning.MIN_ROWS_OF_SORT_PHASE


def concatenation_of_many(facts: Facts, node: Node) -> bool:
    return len(node.inputs) > tuning.MAX_INLINE_PARTS and size(node) <= tuning.SMALL_VALUE


def embedding(facts: Facts, node: Node) -> bool:
    """Storing it lets the first layer share its code with the others."""
    if facts.level[node] > 0 or node not in facts.varying or size(node) > tuning.SMALL_VALUE:
        return False
    if any(each.op == Op.CACHE_WRITE for each in walk([node])):
        return False
    has_wide_rows = node.shape[-1:] >= (tuning.MIN_EMBEDDING_WIDTH,) and node.dtype.size == 2
    return node.op == Op.DEQUANTIZE or has_wide_rows


def long_matmul(facts: Facts, node: Node) -> bool:
    return reduced_length(node) > 0


def chained_matmul(facts: Facts, node: Node) -> bool:
    """Short products are unrolled where they are read, so the code of a chain of them would grow exponentially."""
    behind = ancestors(node.inputs, facts.anchor_of.__contains__)
    return any(each.op == Op.MATMUL and each not in facts.anchor_of for each in behind)


ANCHOR_RULES: dict[Op, list[Callable[[Facts, Node], bool]]] = {
    **{op: [always] for op in HEAVY},
    Op.REDUCE: [large_reduction],
    Op.ARGSORT: [large_sort],
    Op.CONCATENATE: [concatenation_of_many],
    Op.DEQUANTIZE: [embedding],
    Op.TAKE: [embedding],
    Op.MATMUL: [long_matmul, chained_matmul],
}


def needs_staging_copy(facts: Facts, x: Node, matrices: Node) -> bool:
    """Have a phase store a GEMV's activations if they are too large, or too costly, for every block to make."""
    if without_reshapes(x) in facts.anchor_of:
        return False
    items = x.shape[0]
    fits = matrices.op != Op.GROUPS and size_in_bytes(x) // items <= tuning.STAGED_BYTES
    return not fits or facts.cost(x) > tuning.MAX_STAGING_COST * items


# Which nodes join the epilogue of an anchor whose phase computes one of their inputs


def output_of_delta_rule(facts: Facts, node: Node, anchor: Node) -> bool:
    return node.op == Op.DELTA_OUTPUT


def elementwise_after_gemv(facts: Facts, node: Node, anchor: Node) -> bool:
    """A GEMV takes long enough that its epilogue may also wait for a light phase of its own level."""
    if node.op not in _ELEMENTWISE or anchor.op != Op.GEMV:
        return False
    done = facts.level[anchor]
    return all(facts.level[x] <= done and facts.heavy_level[x] < done for x in _other_inputs(facts, node, anchor))


def elementwise_after_light_anchor(facts: Facts, node: Node, anchor: Node) -> bool:
    if node.op not in _ELEMENTWISE or anchor.op in HEAVY or anchor in facts.staging_copies:
        return False
    return all(facts.level[x] < facts.level[anchor] for x in _other_inputs(facts, node, anchor))


EPILOGUE_RULES = (output_of_delta_rule, elementwise_after_gemv, elementwise_after_light_anchor)


def _other_inputs(facts: Facts, node: Node, anchor: Node) -> list[Node]:
    return [each for each in node.inputs if facts.anchor_of.get(each) is not anchor]


# Which nodes are stored


def is_free_to_redo(node: Node) -> bool:
    """Say whether a reader may as well redo the last node of an epilogue: storing it would save no load."""
    widens = node.op == Op.CAST and node.dtype.size >= node.inputs[0].dtype.size
    return widens or node.op == Op.RESHAPE or node.attrs.get("name") in ("square", "negative", "abs")


def is_worth_storing(facts: Facts, node: Node, last_read: int) -> bool:
    """Say whether a side phase should store a node that is last read at the level ``last_read``."""
    level = facts.level[node]
    if last_read <= level or node.op in LAYOUT or node.op in LEAVES:
        return False
    if node not in facts.varying or size(node) > tuning.SMALL_VALUE:
        return False
    if level > 0:
        return facts.cost(node) >= size(node) * tuning.MIN_STORED_COST
    is_float = mx.issubdtype(node.dtype, mx.floating)
    return is_float and facts.cost(node) >= size(node) * tuning.MIN_STORED_COST_AT_START
