"""Rewrite rules that find attention which a model spells by hand, and that simplify its operands.

They take the graph of a prompt, or that of a decode step before ``kv_axis.resolve``. Scores or weights that something
else reads are still computed for it.
"""

from functools import reduce
from math import inf, prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import VIEWS, unbroadcast
from backend_cuda.compiler.ir.builder import Builder, resized
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.passes import constants
from backend_cuda.compiler.passes.rewrite import Rule
from backend_cuda.ops.formats import FLOATS

_WIDEST_HEAD = 576
"""That of latent attention. A wider product is not a head's."""
_MAX_STEPS = 8
"""The most casts, scales and masks that are looked through between the scores and their softmax."""
_ABSORBING_BIAS = -1e9
"""In float32, a score that is added to this is lost, as if it had been replaced."""


class _Scores(NamedTuple):
    """``product * scale``, plus the masks, which are additive or bool."""

    product: Node
    scale: float = 1.0
    masks: tuple[Node, ...] = ()


def products_to_attention(b: Builder, node: Node) -> Node | None:
    """``softmax(q @ k.T * scale + mask) @ v``, with a scale on either factor too, or with ``where`` for the mask."""
    logits = _softmax_input(_uncast(node.inputs[0]))
    scores = _scores(b, logits, _MAX_STEPS) if logits and len(node.shape) >= 3 else None
    if not scores or max(scores.product.inputs[0].shape[-1], node.shape[-1]) > _WIDEST_HEAD:
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(b, each) for each in scores.product.inputs)
    v = b.swap_matrices(node.inputs[1])
    masks = [mask for mask in scores.masks if not _shows_all(mask)]
    causal = len(masks) == 1 and constants.is_causal(masks[0])
    masks = [] if causal else masks

    is_narrow = all(_narrowest(each) in (node.dtype, mx.bool_) for each in (q, k, *masks))
    dtype = node.dtype if is_narrow else mx.float32
    operands = [*(_with_heads(b, b.cast(each, dtype)) for each in (q, k, v)), b.scalar(k.shape[-2], mx.int32)]
    if masks:
        operands.append(_with_heads(b, _joined(b, masks, dtype)))
    shape = (*operands[0].shape[:3], node.shape[-1])
    attrs = {"scale": scores.scale * q_scale * k_scale, "causal": causal, "masked": bool(masks), "sinks": False}
    return b.reshape(b.cast(b.node(Op.ATTENTION, operands, shape, dtype, **attrs), node.dtype), node.shape)


def drop_known_mask(b: Builder, node: Node) -> Node | None:
    """A mask that hides nothing, or that is causal, need not be computed."""
    if not node.attrs["masked"]:
        return None
    mask = node.inputs[4]
    causal = constants.is_causal(mask)
    if not (causal or _shows_all(mask)):
        return None
    attrs = node.attrs | {"masked": False, "causal": causal or node.attrs["causal"]}
    return b.node(Op.ATTENTION, (*node.inputs[:4], *node.inputs[5:]), node.shape, node.dtype, **attrs)


def share_repeated_heads(b: Builder, node: Node) -> Node | None:
    """Keys and values that are repeated for each head of a group are read once."""
    q, k, v, *rest = node.inputs
    keys, values = _unrepeated(b, k, 1), _unrepeated(b, v, 1)
    if not (keys and values and keys.shape[1] == values.shape[1] < k.shape[1]):
        return None
    return b.node(Op.ATTENTION, (q, keys, values, *rest), node.shape, node.dtype, **node.attrs)


RULES = (
    Rule(Op.MATMUL, products_to_attention),
    Rule(Op.ATTENTION, drop_known_mask),
    Rule(Op.ATTENTION, share_repeated_heads),
)


def _is_map(node: Node, name: str) -> bool:
    return node.op == Op.MAP and node.attrs["name"] == name


def _is_float_cast(node: Node) -> bool:
    return node.op == Op.CAST and node.dtype in FLOATS and node.inputs[0].dtype in FLOATS


def _uncast(node: Node) -> Node:
    while _is_float_cast(node):
        [node] = node.inputs
    return node


def _narrowest(node: Node) -> mx.Dtype:
    """Return a type that holds the node's values exactly."""
    while node.op in VIEWS or (_is_float_cast(node) and node.dtype == mx.float32):
        [node] = node.inputs
    return node.dtype


def _softmax_input(weights: Node) -> Node | None:
    """Match what ``lowering`` makes of a softmax."""

    def reduces(spread: Node, kind: str, x: Node) -> bool:
        found = unbroadcast(spread)
        return found.op == Op.REDUCE and found.attrs["kind"] == kind and found.inputs == (x,)

    if not _is_map(weights, "divide"):
        return None
    terms, total = weights.inputs
    if not (reduces(total, "sum", terms) and _is_map(terms, "exp") and _is_map(terms.inputs[0], "subtract")):
        return None
    x, largest = terms.inputs[0].inputs
    return x if reduces(largest, "max", x) else None


def _scores(b: Builder, node: Node, steps: int) -> _Scores | None:
    if node.op == Op.MATMUL:
        return _Scores(node)
    if not steps:
        return None
    if _is_float_cast(node):
        return _scores(b, node.inputs[0], steps - 1)
    if scaled := _scaled(node):
        inner = _scores(b, scaled[0], steps - 1)
        return inner._replace(scale=inner.scale * scaled[1]) if inner and not inner.masks else None
    if _is_map(node, "add"):
        for x, mask in (node.inputs, node.inputs[::-1]):
            if inner := _scores(b, x, steps - 1):
                return inner._replace(masks=(*inner.masks, mask))
    if _is_map(node, "where"):
        condition, *sides = node.inputs
        for negated, (x, fill) in enumerate((sides, sides[::-1])):
            if (value := constants.number(fill)) is not None and (inner := _scores(b, x, steps - 1)):
                seen = b.map("logical_not", condition) if negated else condition
                replacing = _replacing_mask(b, seen, value, node.dtype)
                return inner._replace(masks=(*inner.masks, replacing)) if replacing else None
    return None


def _replacing_mask(b: Builder, seen: Node, fill: float, dtype: mx.Dtype) -> Node | None:
    """Return the mask that does as ``where(seen, scores, fill)``, even for a query that sees no key."""
    source = unbroadcast(seen)
    if fill == -inf or (fill <= constants.HIDING_BIAS and (source.op == Op.CAUSAL_MASK or constants.is_causal(seen))):
        return seen
    return _additive(b, seen, fill, dtype) if fill <= _ABSORBING_BIAS else None


def _additive(b: Builder, seen: Node, fill: float, dtype: mx.Dtype) -> Node:
    source = unbroadcast(seen)
    return b.broadcast(b.map("where", source, b.scalar(0, dtype), fill), seen.shape)


def _joined(b: Builder, masks: list[Node], dtype: mx.Dtype) -> Node:
    if all(mask.dtype == mx.bool_ for mask in masks):
        return reduce(lambda both, mask: b.map("logical_and", both, mask), masks)
    terms = (_additive(b, mask, -inf, dtype) if mask.dtype == mx.bool_ else b.cast(mask, dtype) for mask in masks)
    return reduce(lambda total, term: b.map("add", total, term), terms)


def _shows_all(mask: Node) -> bool:
    return constants.number(mask) == (mask.dtype == mx.bool_)


def _scaled(node: Node) -> tuple[Node, float] | None:
    """Match a product with a positive number, or a quotient by one."""
    divides = _is_map(node, "divide")
    if divides or _is_map(node, "multiply"):
        for x, factor in [node.inputs] if divides else [node.inputs, node.inputs[::-1]]:
            if (value := constants.number(factor)) is not None and 0 < value < inf:
                return x, 1 / value if divides else value
    return None


def _unscaled(b: Builder, node: Node) -> tuple[Node, float]:
    """Return the node without the number that it was multiplied by, and that number."""
    if scaled := _scaled(node):
        return scaled
    if node.op not in VIEWS and not _is_float_cast(node):
        return node, 1.0
    source, scale = _unscaled(b, node.inputs[0])
    if node.op == Op.TRANSPOSE:
        return b.transpose(source, node.attrs["axes"]), scale
    return b.cast(source, node.dtype) if node.op == Op.CAST else getattr(b, node.op)(source, node.shape), scale


def _with_heads(b: Builder, x: Node) -> Node:
    """Give a stack of matrices two batch axes. Grouped heads may have had one for the group too."""
    *batch, rows, columns = x.shape
    first, *heads = batch if len(batch) > 1 else [1, *batch]
    shape = (first, prod(heads), rows, columns)
    if x.op == Op.BROADCAST and prod(x.inputs[0].shape[:-2]) == 1:
        return b.broadcast(b.reshape(x.inputs[0], x.inputs[0].shape[-2:]), shape)
    return b.reshape(x, shape)


def _unrepeated(b: Builder, x: Node, axis: int) -> Node | None:
    """Return one of each run of equal items along the axis, if the graph shows that they are equal."""
    if x.op == Op.BROADCAST:
        [source] = x.inputs
        is_stretched = (*(1,) * len(x.shape), *source.shape)[axis - len(x.shape)] == 1
        return b.broadcast(source, resized(x.shape, axis, 1)) if is_stretched else None
    if x.op == Op.CONCATENATE:
        first = x.inputs[0]
        return first if x.attrs["axis"] == axis and first.shape[axis] == 1 and set(x.inputs) == {first} else None
    if x.op == Op.CAST:
        inner = _unrepeated(b, x.inputs[0], axis)
        return inner and b.cast(inner, x.dtype)
    if x.op == Op.TRANSPOSE:
        inner = _unrepeated(b, x.inputs[0], x.attrs["axes"][axis])
        return inner and b.transpose(inner, x.attrs["axes"])
    if x.op == Op.RESHAPE:
        split = x.inputs[0].shape
        if len(split) == len(x.shape) + 1 and (split[:axis], split[axis + 2 :]) == (
            x.shape[:axis],
            x.shape[axis + 1 :],
        ):
            inner = _unrepeated(b, x.inputs[0], axis + 1)
            return inner and b.reshape(inner, resized(x.shape, axis, split[axis] * inner.shape[axis + 1]))
    return None
