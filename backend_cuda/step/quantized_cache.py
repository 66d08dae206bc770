"""What a quantized KV cache does during a trace, in ops that the graph has."""

from typing import Any

import mlx.core as mx

Packed = tuple[mx.array, ...]


def quantize(x: mx.array, group_size: int, bits: int) -> Packed:
    """Return what ``mx.quantize`` does, for ``bits`` that divide 32. A group's larger end and zero both stay exact."""
    *outer, _ = x.shape
    groups, largest = x.astype(mx.float32).reshape(*outer, -1, group_size), 2**bits - 1
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    from_low, step = mx.abs(low) > mx.abs(high), mx.maximum((high - low) / largest, 1e-7)
    end, step = mx.where(from_low, low, high), mx.where(from_low, step, -step)
    steps = _rounded(end / step)
    scales, biases = mx.where(steps != 0, end / steps, step), mx.where(steps != 0, end, 0)
    codes = mx.clip(_rounded((groups - biases) / scales), 0, largest).astype(mx.uint32)
    words = (codes.reshape(*outer, -1, 32 // bits) << mx.arange(0, 32, bits, dtype=mx.uint32)).sum(-1)
    return words, scales.squeeze(-1).astype(x.dtype), biases.squeeze(-1).astype(x.dtype)


def _rounded(x: mx.array) -> mx.array:
    """MLX's kernels round a tie away from zero, and ``mx.round`` would not."""
    return mx.sign(x) * mx.floor(mx.abs(x) + 0.5)


def attention(
    queries: mx.array, q_keys: Packed, q_values: Packed, scale: float, mask: Any, group_size: int = 64, bits: int = 8
) -> mx.array:
    """Stand for mlx-lm's ``quantized_scaled_dot_product_attention``."""
    keys, values = (mx.dequantize(*each, group_size=group_size, bits=bits) for each in (q_keys, q_values))
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
