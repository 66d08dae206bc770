"""Rules that find what a prompt's kernels can take. Each looks at the graph's structure alone."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.analysis import ancestors, reduced_length, unbroadcast
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.prompt import sizes
from backend_cuda.ops.attention import CausalAttention, RowAttention
from backend_cuda.ops.attention_launch import KEY_MASK
from backend_cuda.ops.formats import FLOATS
from backend_cuda.ops.gated_delta import DeltaScan
from backend_cuda.runtime.probe import Gpu

MAX_ROW_SORT = 1024
"""A block sorts a row by comparing all pairs."""
MAX_ROW_UPDATES = 128
"""A scatter is unrolled over its values."""
MAX_FIXED_ROWS = 32
"""With no token axis to divide them by, each block reduces or sorts all the rows."""

Readers = Mapping[Node, Sequence[Node]]

ELEMENTWISE = (Op.MAP, Op.CAST)
_ALWAYS_IN_ROWS = (*ELEMENTWISE, Op.INTEGER, Op.SCALAR, Op.IOTA, Op.BROADCAST, Op.TRANSPOSE, Op.DEQUANTIZE)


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
    if not axes and (reduced_length(node) or node.op == Op.ARGSORT) and prod(node.shape[:-1]) > MAX_FIXED_ROWS:
        return False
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


def sums_tokens(node: Node) -> bool:
    if node.op != Op.REDUCE or node.attrs["kind"] != "sum" or sizes.varying_axes(node):
        return False
    return node.inputs[0].shape[-1] == token_axis.TOKENS and node.dtype.size == 4


def stored_matrix(product: Node) -> Node:
    """``x @ w.T`` widens a half-precision matrix, between two transposes, for a float32 x. Kernels need no copy."""
    weights = product.inputs[1]
    for op in (Op.TRANSPOSE, Op.CAST, Op.TRANSPOSE):
        if weights.op != op or len(weights.shape) != 2 or weights.attrs.get("axes", (1, 0)) != (1, 0):
            return product.inputs[1]
        [weights] = weights.inputs
    return weights if weights.dtype in FLOATS and product.dtype == mx.float32 else product.inputs[1]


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


def find_row_attention(node: Node, tokens_slot: int, batched: Container[Node], gpu: Gpu) -> RowAttention | None:
    """Attention among the call's own tokens, or from those to a fixed number of keys."""
    if node.op != Op.ATTENTION:
        return None
    q, k, v, _, *rest = attention_operands(node)
    keys, is_cross = k.shape[2], not sizes.varying_axes(k)
    if q.shape[::2] != (1, token_axis.TOKENS) or not (is_cross or keys == token_axis.TOKENS):
        return None
    widths = q.shape[1], k.shape[1], k.shape[3], v.shape[3]
    attrs = node.attrs
    options = {"sinks": attrs["sinks"], "keys": keys if is_cross else None}
    attention = RowAttention(node.dtype, *widths, attrs["scale"], attrs["causal"], tokens_slot, **options)
    if attrs["masked"]:
        *_, heads, queries, masked_keys = 1, 1, 1, *rest[0].shape
        if masked_keys != keys:
            return None
        axes = (rest[0] in batched, heads > 1, queries > 1) if is_cross or heads * queries > 1 else KEY_MASK
        attention = replace(attention, mask_dtype=rest[0].dtype, mask_shape=axes)
    return attention if attention.supports(gpu) else None


def attention_operands(node: Node) -> list[Node]:
    """Attention broadcasts a mask by itself, where a launch would copy it for each head."""
    inputs = list(node.inputs)
    if node.attrs["masked"]:
        inputs[4] = unbroadcast(inputs[4])
    return inputs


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
    if any(node.op not in (*ELEMENTWISE, Op.RESHAPE, Op.BROADCAST) for node in nodes - {*products}):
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
