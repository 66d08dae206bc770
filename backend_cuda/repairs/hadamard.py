"""``mx.hadamard_transform`` of a base matrix's own size, for which MLX's kernel does not build."""

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting, shape_of
from backend_cuda.runtime.device import Stream

_BASES = (12, 20, 28)


def hadamard_transform(original: Op) -> Op:
    def hadamard_transform(a: mx.array, scale: float | None = None, stream: Stream = None) -> mx.array:
        out = original(a, scale, stream=stream)
        if not (out.ndim and (width := shape_of(out)[-1]) in _BASES and reaches_cuda(stream)):
            return out
        with rerouting(
            stream
        ):  # With a zero after each value, the transform of twice the size gives each result twice.
            spread = mx.stack([a, mx.zeros_like(a)], -1).flatten(-2)
            return original(spread, width**-0.5 if scale is None else scale)[..., ::2]

    return hadamard_transform
