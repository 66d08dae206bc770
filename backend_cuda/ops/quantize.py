"""``mx.quantize``."""

from typing import Any

import mlx.core as mx

from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream


def quantize(w: mx.array, /, *args: Any, stream: Stream = None, **named: Any) -> Any:
    """Quantize as ``mx.quantize`` does. On CUDA, stock MLX reads a transposed matrix as if it were not."""
    if isinstance(w, mx.array) and device.target(stream):
        w = mx.contiguous(w, stream=stream)
    return stock.quantize(w, *args, stream=stream, **named)
