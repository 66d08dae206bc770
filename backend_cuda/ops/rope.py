"""``mx.fast.rope`` for long prompts, where stock MLX computes every angle again for each head."""

from math import log2
from typing import Any

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.tracing import transforming

SHORTEST = 128
_THREADS = 256


def rope(a: mx.array, dims: int, **options: Any) -> mx.array:
    """Rotate ``a`` as ``mx.fast.rope`` does."""
    out = stock.rope(a, dims, **options)  # Unevaluated, it checks the arguments.
    if a.ndim != 4 or a.shape[2] < SHORTEST or options.get("stream") is not None or type(options["offset"]) is not int:
        return out
    (batch, heads, length, width), base, periods, gpu = a.shape, options["base"], options.get("freqs"), device.target()
    odd = width % 2 or dims % 2 or not 0 < dims <= min(width, 4096) or (periods is None and base <= 1)
    if not gpu or odd or a.dtype not in FLOATS or not a.size or transforming():
        return out
    # Attention layers transpose just before this, so that undoing it needs no copy.
    x = a.swapaxes(1, 2)
    code = kernel("rope", gpu, X=a.dtype, WIDTH=width, DIMS=dims, TRADITIONAL=options["traditional"], THREADS=_THREADS)
    [rotated] = code(
        [x, x if periods is None else periods.astype(mx.float32)],
        [x.shape],
        [x.dtype],
        [length, heads, options["offset"], float(options["scale"]), log2(base) if periods is None else 0.0],
        blocks=(batch * length,),
        threads=_THREADS,
    )
    return rotated.swapaxes(1, 2)
