"""``mx.quantize``."""

from typing import Any

import mlx.core as mx

from backend_cuda.ops.rows import can_recut, recut
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming


def quantize(w: mx.array, /, *args: Any, stream: Stream = None, **named: Any) -> Any:
    """Quantize as ``mx.quantize`` does. On CUDA, stock MLX reads a transposed matrix as if it were not."""
    if isinstance(w, mx.array) and device.target(stream):
        w = recut(w, stream) if can_recut(w) and not transforming() else mx.contiguous(w, stream=stream)
    return stock.quantize(w, *args, stream=stream, **named)
