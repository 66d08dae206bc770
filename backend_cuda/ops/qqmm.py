"""``mx.qqmm`` and ``mx.gather_qqmm``: round x to the weights' format, then take the ordinary quantized product."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NoReturn

import mlx.core as mx

from backend_cuda.ops.autodiff import differentiable, without_derivative
from backend_cuda.ops.dequantize import dequantize
from backend_cuda.ops.formats import NVFP4_RANGE
from backend_cuda.ops.matmul import gather_qmm
from backend_cuda.ops.quantize import quantize
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.device import Stream

_BLACKWELL = 100


def qqmm(
    x: mx.array,
    w: mx.array,
    scales: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: mx.array | None = None,
    global_scale_w: mx.array | None = None,
    *,
    stream: Stream = None,
) -> mx.array:
    """Quantize ``x``, and ``w`` if it is not yet, and multiply as ``mx.qqmm`` does."""
    ranges = global_scale_x, global_scale_w
    # Building MLX's own node, which is never evaluated, gives its errors.
    out, gpu = stock.qqmm(x, w, scales, group_size, bits, mode, *ranges, stream=stream), device.target(stream)
    has_hardware = gpu is not None and gpu.arch >= _BLACKWELL and mode != "mxfp4"
    if has_hardware or (gpu is None and device.is_stock(stream)):
        return out
    packing = {"group_size": group_size, "bits": bits, "mode": mode, "stream": stream}
    if w.dtype == mx.uint32:
        w = without_derivative(w, ValueError, "[qqmm] There is no gradient wrt the quantized weights.")
    refuse = partial(_no_derivative, RuntimeError, "qqmm")
    return differentiable(partial(_product, packing), partial(_vjp, packing), refuse)(x, w, scales, *ranges)


def gather_qqmm(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
    global_scale_x: mx.array | None = None,
    global_scale_w: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    stream: Stream = None,
) -> mx.array:
    """Do the same with gathered matrices, as ``mx.gather_qqmm`` does. As there, a lone global scale is ignored."""
    indices, ranges = (lhs_indices, rhs_indices), (global_scale_x, global_scale_w)
    packing = {"group_size": group_size, "bits": bits, "mode": mode, "stream": stream}
    out = stock.gather_qqmm(
        x, w, scales, *indices, group_size, bits, mode, *ranges, sorted_indices=sorted_indices, stream=stream
    )
    if device.target(stream) is None and device.is_stock(stream):
        return out
    if global_scale_x is None or global_scale_w is None:
        ranges = (None, None)
    refuse: Callable[..., Any] = partial(_no_derivative, ValueError, "gather_qqmm")
    return differentiable(partial(_product, packing), refuse, refuse)(x, w, scales, *ranges, *indices)


def _product(packing: dict[str, Any], x: mx.array, w: mx.array, scales: Any, *rest: Any) -> mx.array:
    x_range, w_range, lhs, rhs = (*rest, None, None)[:4]
    if w.dtype != mx.uint32:
        w, scales = quantize(w, **packing, global_scale=w_range)
    # Half precision holds a code times its group's scale, but not times a global scale too.
    dtype = x.dtype if x_range is None else mx.float32
    codes, x_scales = quantize(mx.atleast_2d(x), **packing, global_scale=x_range)
    rounded = dequantize(codes, x_scales, dtype=dtype, **packing, global_scale=x_range).reshape(x.shape)
    if x.ndim == 2 < w.ndim and rhs is None:  # Without indices, it would meet only the first matrix.
        rhs = mx.arange(prod(w.shape[:-2]), dtype=mx.uint32).reshape(w.shape[:-2])
    out = gather_qmm(rounded, w, scales, None, lhs, rhs, **packing)
    if w_range is None:
        return out
    if w_range.size > 1:
        w_range = (w_range.reshape(w.shape[:-2]) if rhs is None else w_range.flatten()[rhs])[..., None, None]
    return (out * (w_range / NVFP4_RANGE)).reshape(out.shape).astype(x.dtype)


def _vjp(packing: dict[str, Any], arguments: Sequence[Any], cotangent: mx.array) -> list[mx.array | None]:
    """As in MLX, each gradient is itself a product of two operands that are quantized along its sum."""
    x, w, scales, x_range, w_range = arguments
    rows, cotangent = x.reshape(-1, x.shape[-1]), cotangent.reshape(-1, len(w))
    largest = None if x_range is None else mx.abs(cotangent).max().astype(mx.float32)

    def product(a: mx.array, b: mx.array, b_range: mx.array | None) -> mx.array:
        a, b = (mx.pad(each, [(0, 0), (0, -each.shape[1] % 32)]) for each in (a, b))  # To whole groups.
        return _product(packing, a, b, None, largest, b_range)

    if w.dtype == mx.uint32:
        dense = dequantize(w, scales, dtype=x.dtype, **packing, global_scale=w_range)
        return [product(cotangent, dense.T, w_range).reshape(x.shape)]
    return [product(cotangent, w.T, w_range).reshape(x.shape), product(cotangent.T, rows.T, x_range)]


def _no_derivative(kind: type[Exception], op: str, *_: Any) -> NoReturn:
    raise kind(f"[{op}] This derivative is not implemented, as in MLX.")
