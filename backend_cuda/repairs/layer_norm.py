"""``mx.fast.layer_norm``, whose gradient reads the wrong weights for the part of a row after its last whole vector."""

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting, shape_of, unfused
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
            return unfused(lambda rows: original(rows, weight, bias, eps), x)

    return layer_norm
