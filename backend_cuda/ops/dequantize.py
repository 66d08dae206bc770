"""``mx.dequantize``."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.ops.autodiff import differentiable, or_zeros, without_derivative
from backend_cuda.ops.formats import Format, cast, format_of, require_float
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import ceil_div, fixed_shapes, grid, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import mapping, transforming

_THREADS, _STEPS = 256, 4


class Packed(NamedTuple):
    w: mx.array
    scales: mx.array
    biases: mx.array | None
    global_scale: mx.array | None


def dequantize(
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    dtype: mx.Dtype | None = None,
    *,
    stream: Stream = None,
) -> mx.array:
    """Dequantize ``w`` as ``mx.dequantize`` does, rounding each weight once, as Metal does."""
    # Building MLX's own node, which is never evaluated, gives its errors, shape and dtype.
    out = stock.dequantize(w, scales, biases, group_size, bits, mode, global_scale, dtype, stream=stream)
    gpu = device.target(stream)
    if (gpu is None and device.is_stock(stream)) or not out.size:
        return out
    require_float("dequantize", out.dtype)
    format = format_of("dequantize", w, scales, biases, group_size, bits, mode)
    scales, biases = (cast(each, format.scale_dtype, stream) for each in (scales, biases))
    if gpu and not transforming():
        return expand(Packed(w, scales, biases, global_scale), format, out.dtype, gpu, stream)
    if biases is None:
        message = f"[dequantize] There is no gradient wrt the quantized weights or scales in {mode}."
        w, scales = (without_derivative(each, ValueError, message) for each in (w, scales))
    return _function(format, out.dtype, None if mapping.depth else gpu, stream)(w, scales, biases, global_scale)


def reference(packed: Packed, format: Format, dtype: mx.Dtype) -> mx.array:
    """Define the op in plain MLX."""
    count("reference", "dequantize")
    fixed_shapes.nodes += 1
    w, scales, biases, global_scale = packed
    if format.mode == "affine":
        scales, biases = cast(scales, mx.float32), cast(biases, mx.float32)
    return stock.dequantize(w, scales, biases, global_scale=global_scale, dtype=mx.float32, **format.keywords).astype(
        dtype
    )


def expand(
    packed: Packed, format: Format, dtype: mx.Dtype, gpu: Gpu, stream: Stream, after: mx.array | None = None
) -> mx.array:
    """Launch the kernel, no earlier than ``after`` is computed."""
    w = packed.w
    rows, width = prod(w.shape[:-1]), w.shape[-1] * 32 // format.bits
    return kernel("dequantize", gpu, FORMAT=format, OUT=dtype, THREADS=_THREADS, STEPS=_STEPS)(
        [packed.scales if each is None else each for each in (*packed, after)],
        [(*w.shape[:-1], width)],
        [dtype],
        [rows, width, int(packed.global_scale is not None)],
        blocks=grid(1, ceil_div(rows * width, 8 * _THREADS * _STEPS)),
        threads=_THREADS,
        stream=stream,
    )[0]


def _function(format: Format, dtype: mx.Dtype, gpu: Gpu | None, stream: Stream) -> Any:
    return _build(format, dtype, gpu) if stream is None else _build.__wrapped__(format, dtype, gpu, stream)


@cache
def _build(format: Format, dtype: mx.Dtype, gpu: Gpu | None, stream: Stream = None) -> Any:
    def forward(*arguments: Any) -> mx.array:
        packed = Packed(*arguments)
        return expand(packed, format, dtype, gpu, stream) if gpu else reference(packed, format, dtype)

    def vjp(arguments: Sequence[Any], cotangent: mx.array) -> list[mx.array | None]:
        w, scales, biases, global_scale = arguments
        if biases is None:
            if global_scale is None:
                return []
            unit = _function(format, mx.float32, gpu, stream)(w, scales, None, mx.ones_like(global_scale))
            return [None, None, None, (unit * cotangent).sum().reshape(global_scale.shape)]
        codes = _function(format, mx.float32, gpu, stream)(w, mx.ones_like(scales), mx.zeros_like(biases), None)
        terms = (codes * cotangent, cotangent.astype(mx.float32))
        return [None, *(term.reshape(*scales.shape, -1).sum(-1) for term in terms)]

    def jvp(arguments: Sequence[Any], tangents: Sequence[Any]) -> mx.array:
        w, scales, biases, global_scale = arguments
        if biases is None:
            return function(w, scales, None, or_zeros(tangents[3], global_scale))
        return function(w, or_zeros(tangents[1], scales), or_zeros(tangents[2], biases), None)

    function = differentiable(forward, vjp, jvp)

    @function.vmap
    def _(arguments: Sequence[Any], axes: Sequence[int | None]) -> tuple[mx.array, int]:
        size = next(each.shape[axis] for each, axis in zip(arguments, axes, strict=True) if axis is not None)
        slices = [
            [each if axis is None else mx.take(each, i, axis) for each, axis in zip(arguments, axes, strict=True)]
            for i in range(size)
        ]
        return mx.stack([function(*each) for each in slices]), 0

    return function
