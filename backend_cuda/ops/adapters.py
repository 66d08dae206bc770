"""``mx.gather_mm`` for the thin matrices of LoRA on experts, which MLX before 0.31.2 cannot train on CUDA."""

import re
from math import prod

import mlx.core as mx

from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream

NEEDED = tuple(map(int, re.findall(r"\d+", mx.__version__)[:3])) < (0, 31, 2)
HIGHEST_RANK = 128


def gather_mm(
    a: mx.array,
    b: mx.array,
    /,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    stream: Stream = None,
) -> mx.array:
    """Multiply gathered matrices, as ``mx.gather_mm`` does."""
    out = stock.gather_mm(a, b, lhs_indices, rhs_indices, sorted_indices=sorted_indices, stream=stream)
    routed = lhs_indices is None and stream is None and a.ndim > 2 and a.shape[-2] == 1 and b.ndim == 3
    if rhs_indices is None or not (routed and out.size and 0 < min(b.shape[1:]) <= HIGHEST_RANK and device.target()):
        return out
    (matrices, k, n), items = b.shape, prod(out.shape[:-2])
    if items <= matrices:
        return a @ b[mx.stop_gradient(rhs_indices)]
    # One dense product with every matrix side by side is wasteful, but small in memory and easy to differentiate.
    chosen = mx.stop_gradient(rhs_indices[..., None] == mx.arange(matrices))[..., None]
    if n <= k:
        every = (a @ b.swapaxes(0, 1).reshape(k, -1)).reshape(*a.shape[:-2], matrices, n)
        return mx.where(chosen, every, 0).sum(-2, keepdims=True)
    return (mx.where(chosen, a, 0).reshape(items, -1) @ b.reshape(-1, n)).reshape(out.shape)
