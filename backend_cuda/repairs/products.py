"""``mx.matmul`` and ``mx.addmm``.

An empty product crashes, a matrix of 2**31 elements times a vector is wrong, and cuBLAS adds no bias to batches of
several axes.
"""

import mlx.core as mx

from backend_cuda.repairs import transposes
from backend_cuda.repairs.common import Op, reaches_cuda, rerouting, size_of
from backend_cuda.runtime.device import Stream

_MOST = 2**31


def matmul(original: Op) -> Op:
    def matmul(a: mx.array, b: mx.array, /, *, stream: Stream = None) -> mx.array:
        if transposes.views:
            a, b = transposes.view(a), transposes.view(b)
        out = original(a, b) if stream is None else original(a, b, stream=stream)
        if type(a) is not type(b) or (0 < size_of(a) <= _MOST and 0 < size_of(b) <= _MOST) or not reaches_cuda(stream):
            return out
        with rerouting(stream):
            if not (a.size and b.size):
                return mx.zeros(out.shape, out.dtype)
            # cuBLAS takes two vectors.
            if a.ndim == 1 or a.shape[-2] == 1:
                return _first(original(mx.repeat(mx.atleast_2d(a), 2, -2), b), out, -2 if b.ndim > 1 else -1)
            if b.ndim == 1 or b.shape[-1] == 1:
                return _first(original(a, mx.repeat(b[:, None] if b.ndim == 1 else b, 2, -1)), out, -1)
            return out

    return matmul


def addmm(original: Op) -> Op:
    def addmm(
        c: mx.array, a: mx.array, b: mx.array, /, alpha: float = 1.0, beta: float = 1.0, *, stream: Stream = None
    ) -> mx.array:
        if transposes.views:
            a, b = transposes.view(a), transposes.view(b)
        out = original(c, a, b, alpha, beta, stream=stream)
        is_plain = size_of(a) and size_of(b) and (out.ndim < 4 or (b.ndim == 2 and getattr(c, "ndim", 0) < 2))
        if is_plain or not reaches_cuda(stream):
            return out
        with rerouting(stream):
            return (alpha * (a.astype(out.dtype) @ b) + beta * c).astype(out.dtype)

    return addmm


def _first(pair: mx.array, like: mx.array, axis: int) -> mx.array:
    return mx.take(pair, 0, axis).reshape(like.shape)
