"""Rules that find what a prompt's tuned kernels can take. Each looks at the graph's structure alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.analysis import ancestors
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.prompt import epilogue, sizes
from backend_cuda.ops.attention import CausalAttention
from backend_cuda.ops.gated_delta import DeltaScan
from backend_cuda.ops.gemm import Gemm
from backend_cuda.runtime.probe import Gpu

MAX_MATRICES = 4
"""That one launch of the GEMM takes."""
MAX_ROW_SORT = 1024
"""A block sorts a row by comparing all pairs."""
MAX_ROW_UPDATES = 128
"""A scatter is unrolled over its values."""

Readers = Mapping[Node, Sequence[Node]]

_ELEMENTWISE = (Op.MAP, Op.CAST)
_ALWAYS_IN_ROWS = (*_ELEMENTWISE, Op.INTEGER, Op.SCALAR, Op.IOTA, Op.BROADCAST, Op.TRANSPOSE, Op.DEQUANTIZE)


def fits_a_row_kernel(node: Node) -> bool:
    """Say whether a block can compute one token's part of the node, from that token and a few before it."""
    for each in (node, *node.inputs):
        axes = sizes.varying_axes(each)
        if len(axes) > 1 or (axes and not token_axis.parse(each.shape[axes[0]])):
            return False
    if node.op in _ALWAYS_IN_ROWS:
        return True
    if not node.inputs:
        return False
    source = node.inputs[0]
    axes = sizes.varying_axes(source)
    match node.op:
        case Op.RESHAPE:
            return not axes or prod(source.shape[: axes[0]]) == prod(node.shape[: sizes.varying_axes(node)[0]])
        case Op.SLICE:
            return all(node.shape[i] == source.shape[i] or source.shape[i] < 2 * token_axis.TOKENS for i in axes)
        case Op.CONCATENATE:
            *before, last = (part.shape[node.attrs["axis"]] for part in node.inputs)
            return not any(map(sizes.varies, before)) and last < 2 * token_axis.TOKENS
        case Op.TAKE | Op.TAKE_ALONG:
            return node.attrs["axis"] not in axes
        case Op.PUT_ALONG:
            return node.attrs["axis"] not in axes and node.inputs[1].shape[node.attrs["axis"]] <= MAX_ROW_UPDATES
        case Op.REDUCE:
            return not sizes.varies(source.shape[-1])
        case Op.ARGSORT:
            return source.shape[-1] <= MAX_ROW_SORT and source.dtype.size < 8
    return False


# Products


@dataclass
class Products:
    """One launch of the GEMM: products that share their activations, and for experts their routes."""

    gemm: Gemm
    members: list[Node]
    x: Node
    routes: Node | None
    combined: Node | None = None
    """The node that the epilogue makes of two members, which are then not stored."""
    extras: Sequence[Node] = ()
    """The weights that the epilogue reads."""


def find_products(nodes: Sequence[Node], readers: Readers, gpu: Gpu) -> list[Products]:
    """Return the launches for all the quantized products that the GEMM takes."""
    siblings = defaultdict[Any, list[Products]](list)
    for node in nodes:
        single = _single_product(node)
        if single and single.gemm.supports(gpu):
            siblings[single.x, single.routes, replace(single.gemm, widths=())].append(single)
    found = []
    for singles in siblings.values():
        pairs, singles = _gated_pairs(singles, readers)
        found += [*pairs, *_side_by_side(singles, readers)]
    return found


def packed_weights(product: Node) -> tuple[Node, ...]:
    return product.inputs[2 if product.op == Op.GATHER_QMM else 1 :]


def _single_product(node: Node) -> Products | None:
    if node.op not in (Op.QMM, Op.GATHER_QMM) or sizes.token_axis_of(node) != 0:
        return None
    x, weights = node.inputs[0], packed_weights(node)
    if x.dtype != node.dtype or any(each.op != Op.WEIGHT for each in weights):
        return None
    gemm = Gemm(node.attrs["format"], node.dtype, x.shape[-1], (node.shape[-1],), per_token=sizes.rows_per_token(node))
    if node.op == Op.QMM:
        return Products(gemm, [node], sizes.same_rows(x), None)
    if x.shape[1] != 1 or not node.attrs["transpose"]:
        return None
    x, repeats = _without_repeats(sizes.same_rows(x), gemm.k)
    gemm = replace(gemm, experts=weights[0].shape[0], x_repeats=repeats)
    return Products(gemm, [node], x, _without_sign_change(node.inputs[1]))


def _without_repeats(x: Node, k: int) -> tuple[Node, int]:
    """A token's activations are repeated for each of its experts. The GEMM reads them from one row."""
    if x.op == Op.BROADCAST and x.shape[-1] == k:
        source = x.inputs[0]
        if sizes.token_axis_of(source) is not None and prod(sizes.row_shape(source)) == source.shape[-1] == k:
            return sizes.same_rows(source), prod(sizes.row_shape(x)) // k
    return x, 1


def _without_sign_change(routes: Node) -> Node:
    routes = sizes.same_rows(routes)
    if routes.op == Op.CAST and routes.inputs[0].dtype == mx.int32:
        return sizes.same_rows(routes.inputs[0])
    return routes


def _gated_pairs(singles: list[Products], readers: Readers) -> tuple[list[Products], list[Products]]:
    """Two products that are only read through one elementwise function, as gate and up are, become one launch."""
    pairs, rest = [], []
    waiting = list(singles)
    while waiting:
        first = waiting.pop(0)
        for second in waiting:
            if pair := _gated_pair(first, second, readers):
                waiting.remove(second)
                pairs.append(pair)
                break
        else:
            rest.append(first)
    return pairs, rest


def _gated_pair(first: Products, second: Products, readers: Readers) -> Products | None:
    members = [*first.members, *second.members]
    combined = _meeting_point(members, readers) if first.gemm == second.gemm else None
    written = combined and epilogue.write(combined, members, first.routes)
    if not written:
        return None
    code, extras = written
    gemm = replace(first.gemm, widths=2 * first.gemm.widths, epilogue=code)
    return Products(gemm, members, first.x, first.routes, combined, extras)


def _meeting_point(members: Sequence[Node], readers: Readers) -> Node | None:
    """Return the first node of the members' type through which all their uses pass, by elementwise ops alone."""
    width, dtype = members[0].shape[-1], members[0].dtype
    reached, stack = dict.fromkeys(members), list(members)
    while stack:
        for reader in readers[stack.pop()]:
            keeps_columns = reader.op in _ELEMENTWISE or (reader.op == Op.RESHAPE and reader.shape[-1] == width)
            if keeps_columns and reader not in reached:
                reached[reader] = None
                stack.append(reader)
            if len(reached) > epilogue.MAX_NODES:
                return None
    candidates = []
    for node in reached:
        before = {each for each in ancestors([node], lambda each: each not in reached) if each in reached} - {node}
        is_closed = all(reader in before or reader is node for each in before for reader in readers[each])
        if node.dtype == dtype and is_closed and before.issuperset(members) and all(map(readers.get, before)):
            candidates.append((len(before), node))
    return min(candidates, key=lambda each: each[0])[1] if candidates else None


def _side_by_side(singles: list[Products], readers: Readers) -> list[Products]:
    """Dense products that only row kernels read share a launch, and may leave those kernels partial sums to add."""
    alone, together = [], []
    for single in singles:
        (together if _only_row_kernels_read(single.members[0], readers) else alone).append(single)
    together.sort(key=lambda single: -single.gemm.widths[0])  # The wide results then start on vector boundaries.
    step = 1 if singles and singles[0].routes else MAX_MATRICES
    for start in range(0, len(together), step):
        members = [single.members[0] for single in together[start : start + step]]
        gemm = replace(together[0].gemm, widths=tuple(node.shape[-1] for node in members), may_split=True)
        alone.append(replace(together[0], gemm=gemm, members=members))
    return alone


def _only_row_kernels_read(node: Node, readers: Readers) -> bool:
    """Any other reader gets a copy from a row kernel, which would cost a launch."""
    if not readers[node]:
        return False
    for reader in readers[node]:
        is_view = sizes.same_rows(reader) is not reader
        if is_view and not _only_row_kernels_read(reader, readers):
            return False
        if reader.op != Op.KV_APPEND and not fits_a_row_kernel(reader):
            return False
    return True


# Attention and the delta rule


def find_attention(node: Node, gpu: Gpu) -> CausalAttention | None:
    """Attention over a KV buffer with a causal mask, windowed or not, needs neither the mask nor a view of the rows."""
    q, k, v, _, *rest = node.inputs
    if k.op != Op.KV_APPEND or v.op != Op.KV_APPEND or q.shape[::2] != (1, token_axis.TOKENS):
        return None
    window = None
    if node.attrs["masked"]:
        mask = rest[0]
        while mask.op in (Op.BROADCAST, Op.RESHAPE) and mask.inputs[0].shape[-2:] == mask.shape[-2:]:
            mask = mask.inputs[0]
        if mask.op != Op.CAUSAL_MASK:
            return None
        window = mask.attrs["window"]
    elif not node.attrs["causal"]:
        return None
    widths = q.shape[1], k.shape[1], k.shape[3], v.shape[3]
    position_slot = k.inputs[1].attrs["slot"]
    attention = CausalAttention(node.dtype, *widths, node.attrs["scale"], window, node.attrs["sinks"], position_slot)
    return attention if attention.supports(gpu) else None


def find_delta_scan(node: Node, gpu: Gpu) -> DeltaScan | None:
    q, _, v, decay, _, _ = node.inputs
    if q.shape[0] != 1:
        return None
    dtypes = tuple(each.dtype for each in node.inputs)
    scan = DeltaScan(dtypes, q.shape[2], v.shape[2], q.shape[3], v.shape[3], per_channel=len(decay.shape) == 4)
    return scan if scan.supports(gpu) else None


# Logits


class Logits(NamedTuple):
    inputs: list[Node]
    """The activations, and then whatever does not depend on the tokens."""
    nodes: list[Node]
    """The product and what follows it, in order."""


def find_logits(result: Node, readers: Readers) -> Logits | None:
    """Match a result that is one product of each token's row, and perhaps elementwise ops on that."""
    if result.shape[:2] != (1, token_axis.TOKENS):
        return None

    def is_product(node: Node) -> bool:
        return node.op in (Op.QMM, Op.MATMUL)

    behind = ancestors([result], lambda node: is_product(node) or not sizes.varying_axes(node))
    nodes = set(filter(sizes.varying_axes, behind))
    products = list(filter(is_product, nodes))
    if len(products) != 1:
        return None
    if any(node.op not in (*_ELEMENTWISE, Op.RESHAPE, Op.BROADCAST) for node in nodes - {*products}):
        return None
    x = products[0].inputs[0]
    computed = (node for node in nodes if node.op != Op.BROADCAST and node is not result)
    if x.shape[-2] != token_axis.TOKENS or any(reader not in nodes for node in computed for reader in readers[node]):
        return None
    others = dict.fromkeys(each for node in nodes for each in node.inputs if each not in nodes and each is not x)
    if any(map(sizes.varying_axes, others)):
        return None
    return Logits([x, *others], [node for node in walk([result]) if node in nodes])


def readers_of(nodes: Iterable[Node]) -> Readers:
    readers = defaultdict[Node, list[Node]](list)
    for node in nodes:
        for each in dict.fromkeys(node.inputs):
            readers[each].append(node)
    return readers
