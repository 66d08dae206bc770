"""How a quantized KV cache packs its new rows during a trace, in ops that the graph has."""

import mlx.core as mx


def quantize(x: mx.array, group_size: int, bits: int) -> tuple[mx.array, ...]:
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
