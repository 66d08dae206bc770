"""Causal attention in bounded memory, for the head sizes and dtypes that MLX has no fused CUDA kernel for."""

import mlx.core as mx

MOST_SCORES = 1 << 25
"""MLX would otherwise hold every score of a chunk at once: 4 GB, several times over, at 32,768 keys."""


def causal_attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
    """Attend a block of queries at a time, each block to only the keys that it may see."""
    batch, heads, length, _ = queries.shape
    earlier = keys.shape[2] - length
    step = max(MOST_SCORES // (batch * heads * keys.shape[2]) // 16, 1) * 16
    blocks: list[mx.array] = []
    for start in range(0, length, step):
        block, seen = queries[:, :, start : start + step], slice(earlier + start + step)
        if blocks:  # MLX evaluates breadth first, so independent blocks would all be alive together.
            block = mx.depends(block, blocks[-1])
        blocks.append(
            mx.fast.scaled_dot_product_attention(
                block, keys[:, :, seen], values[:, :, seen], scale=scale, mask="causal"
            )
        )
    return mx.concatenate(blocks, axis=2)
