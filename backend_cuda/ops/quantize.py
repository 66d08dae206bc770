"""``mx.quantize``."""

from typing import Any

import mlx.core as mx

from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming

_UNIT = 8


def quantize(w: mx.array, /, *args: Any, stream: Stream = None, **named: Any) -> Any:
    """Quantize as ``mx.quantize`` does. On CUDA, stock MLX reads a transposed matrix as if it were not."""
    if isinstance(w, mx.array) and device.target(stream):
        w = _row_by_row(w, stream)
    return stock.quantize(w, *args, stream=stream, **named)


def _row_by_row(w: mx.array, stream: Stream) -> mx.array:
    """Weights often stay lazy until they are exported, and MLX cannot export ``mx.contiguous``.

    Cutting a transposed matrix's rows into pieces copies it too, but fixes its shape.
    """
    if transforming() or not w.size or w.size % _UNIT:
        return mx.contiguous(w, stream=stream)
    return w.reshape(-1, _UNIT, stream=stream).reshape(w.shape, stream=stream)
