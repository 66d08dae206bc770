"""Causal attention in bounded memory, for the head sizes and dtypes that MLX has no fused CUDA kernel for."""

import mlx.core as mx

from backend_cuda.compiler.frontend import calls, token_axis
from backend_cuda.ops.attention import CausalAttention
from backend_cuda.runtime import device

MAX_SCORES = 1 << 25
"""MLX would otherwise hold every score of a chunk at once: 4 GB for 16 heads, 2,048 queries and 32,768 keys."""


def causal_attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Attend a block of queries at a time, each block to only the keys that it may see."""
    if token_axis.is_tracing():
        return _traced(queries, keys, values, scale)
    batch, heads, length, _ = queries.shape
    earlier = keys.shape[2] - length
    step = max(MAX_SCORES // (batch * heads * keys.shape[2]) // 16, 1) * 16
    blocks: list[mx.array] = []
    for start in range(0, length, step):
        if blocks:  # Queued work keeps its buffers, so stay only two blocks ahead of the device.
            mx.async_eval(blocks[-1])
            mx.eval(blocks[-3:-2])
        block, seen = queries[:, :, start : start + step], slice(earlier + start + step)
        blocks.append(
            mx.fast.scaled_dot_product_attention(
                block, keys[:, :, seen], values[:, :, seen], scale=scale, mask="causal"
            )
        )
    return mx.concatenate(blocks, axis=2)


def _traced(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """A compiled prompt's own kernel holds no scores. Where it cannot serve, the blocks are a launch of their own."""
    (_, heads, _, dk), (_, key_heads, _, dv), gpu = queries.shape, values.shape, device.target()
    fused = CausalAttention(queries.dtype, heads, key_heads, dk, dv, scale, window=None, sinks=False, position_slot=0)
    if gpu and fused.supports(gpu) and keys.dtype == queries.dtype:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask="causal")
    result = (*queries.shape[:3], dv), mx.result_type(queries, keys, values)
    return calls.call_with("attention", causal_attention, (queries, keys, values, scale), [result], any_length=True)[0]
