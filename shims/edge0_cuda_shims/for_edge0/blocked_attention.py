"""Causal attention in bounded memory, for the head sizes and dtypes that MLX has no fused CUDA kernel for."""

import mlx.core as mx

MAX_SCORES = 1 << 25
"""MLX would otherwise hold every score of a chunk at once: 4 GB for 16 heads, 2,048 queries and 32,768 keys."""


def causal_attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Attend a block of queries at a time, each block to only the keys that it may see."""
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
