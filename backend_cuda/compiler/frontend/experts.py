"""Routed products over experts that are layers of their own. Stacking their weights would hold each twice."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import opaque_ops
from backend_cuda.compiler.ir.graph import Op, Unsupported
from backend_cuda.ops.formats import format_of


def routed(layers: Sequence[Any], choices: mx.array, x: mx.array) -> mx.array:
    """In a step's trace, apply to each row of ``x`` the ``nn.QuantizedLinear`` that ``choices`` has for it."""
    from mlx.nn import QuantizedLinear

    if any(type(layer) is not QuantizedLinear or "bias" in layer for layer in layers):
        raise Unsupported("separate experts that are not quantized layers without a bias")
    stored, kinds = [], set()
    for layer in layers:
        packed = layer.weight, layer.scales, layer.get("biases")
        format = format_of("quantized_matmul", *packed, layer.group_size, layer.bits, layer.mode)
        stored.append(opaque_ops._stored(format, packed, stacked=False))
        kinds.add((format, layer.weight.shape))
    if len(kinds) > 1:
        raise Unsupported("separate experts of several formats")
    stacks = [
        opaque_ops._emit(Op.STACK, parts, (len(parts), *parts[0].shape), parts[0].dtype)
        for parts in zip(*stored, strict=True)
    ]
    like = layers[0](x)
    operands, shape = (x[:, None], choices.astype(mx.uint32), *stacks), (len(x), 1, like.shape[1])
    return opaque_ops._emit(Op.GATHER_QMM, operands, shape, like.dtype, format=format, transpose=True).squeeze(1)
