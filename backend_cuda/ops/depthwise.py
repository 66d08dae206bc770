"""The short depthwise ``mx.conv1d`` of recurrent layers, which cuDNN runs twenty times below memory speed."""

from functools import lru_cache
from typing import Any

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS, cast
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Launch, Shape, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

_THREADS, _STEPS, _MAX_TAPS = 256, 16, 16


def conv1d(
    input: mx.array,
    weight: mx.array,
    /,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    *,
    stream: Stream = None,
) -> Any:
    """Convolve as ``mx.conv1d`` does."""
    out = stock.conv1d(input, weight, stride, padding, dilation, groups, stream=stream)  # Unevaluated, it checks.
    if input.ndim != 3:  # MLX also takes images.
        return out
    (batch, _, channels), taps, gpu = input.shape, weight.shape[1], device.target(stream)
    plain = (stride, padding, dilation, groups, len(weight)) == (1, 0, 1, channels, channels) and taps <= _MAX_TAPS
    if not (gpu and plain and out.size and out.dtype in FLOATS and batch < 2**16) or transforming():
        return out
    launch = (_launch if stream is None else _launch.__wrapped__)(out.shape, out.dtype, taps, gpu, stream)
    return launch([cast(input, out.dtype, stream), cast(weight, out.dtype, stream)])[0]


@lru_cache(256)
def _launch(shape: Shape, dtype: mx.Dtype, taps: int, gpu: Gpu, stream: Stream) -> Launch:
    batch, length, channels = shape
    return kernel("depthwise", gpu, X=dtype, TAPS=taps, STEPS=_STEPS, THREADS=_THREADS).bound(
        (shape,),
        (dtype,),
        (length + taps - 1, channels),
        repeated=length == 1 and stream is None,
        blocks=(ceil_div(length, _STEPS), ceil_div(channels, _THREADS), batch),
        threads=_THREADS,
        stream=stream,
    )
