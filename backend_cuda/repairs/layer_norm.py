"""``mx.fast.layer_norm``, whose gradient reads the wrong weights for the part of a row after its last whole vector."""

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting, shape_of
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming

_VECTOR_BYTES = 16


def layer_norm(original: Op) -> Op:
    def layer_norm(
        x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, *, stream: Stream = None
    ) -> mx.array:
        out = original(x, weight, bias, eps, stream=stream)
        if not (shape_of(out)[-1] * out.itemsize % _VECTOR_BYTES and transforming() and reaches_cuda(stream)):
            return out
        with rerouting(stream):
            wide = x.astype(mx.float32)
            centered = wide - wide.mean(-1, keepdims=True)
            y = (centered * mx.rsqrt(centered.square().mean(-1, keepdims=True) + eps)).astype(out.dtype)
            y = y if weight is None else y * weight
            return y if bias is None else y + bias.astype(out.dtype)

    return layer_norm
