"""The faults of ``mx.fast.scaled_dot_product_attention``."""

from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import MOST_BLOCKS, Op, in_pieces, reaches_cuda, rerouting, shape_of
from backend_cuda.runtime.tracing import transforming

_CACHE_STEP = 256
"""From this many keys, MLX takes one query's keys for the start of a cache, wherever in their buffer they lie."""
_FEW_QUERIES, _MOST_SEQUENCES = 3, MOST_BLOCKS // 32
"""The kernel for a few queries may give each sequence 32 blocks."""
_TILE = 128
"""cuDNN makes the gradient when the queries fill its tiles."""


def attention(original: Op) -> Op:
    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        stream = options.get("stream")
        if options.get("force_fused") and reaches_cuda(stream):
            del options["force_fused"]  # Metal fuses more shapes. Here each that has a fused kernel gets it anyway.
        out = original(q, k, v, **options)
        (batch, _, queries, _), keys, is_half = shape_of(q), shape_of(k)[2], out.itemsize == 2
        if isinstance(options.get("mask"), mx.array):
            route = _over_whole_tiles if is_half and not queries % _TILE and keys % _TILE and transforming() else None
        elif queries == 1 and keys >= _CACHE_STEP and is_half:
            route = _as_no_cache
        else:
            route = _in_batches if queries <= _FEW_QUERIES and batch > _MOST_SEQUENCES else None
        if not (route and reaches_cuda(stream) and out.size):
            return out
        with rerouting(stream):
            return route(partial(original, **options), q, k, v)

    return attention


def _in_batches(attend: partial[mx.array], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return in_pieces(attend, _MOST_SEQUENCES, q, k, v)


def _as_no_cache(attend: partial[mx.array], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Make each head of keys a sequence. Nothing is copied, but the strides no longer look like a cache's."""
    if attend.keywords.get("sinks") is not None:
        return attend(q, k, v, mask=mx.array(True))
    batch, heads, _, width = q.shape
    k, v = (mx.expand_dims(each.flatten(0, 1), 1) for each in (k, v))
    return _in_batches(attend, q.reshape(len(k), -1, 1, width), k, v).reshape(batch, heads, 1, -1)


def _over_whole_tiles(attend: partial[mx.array], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """cuDNN scores the rest of the last tile 0, which overflows beside low scores. So fill it with masked keys."""
    mask, keys = attend.keywords["mask"], k.shape[2]
    mask, extra = mx.broadcast_to(mask, (*mask.shape[:-1], keys)), (-keys % _TILE, 0)
    k, v = (mx.pad(each, [(0, 0), (0, 0), extra, (0, 0)]) for each in (k, v))
    hidden = False if mask.dtype == mx.bool_ else -mx.inf
    return attend(q, k, v, mask=mx.pad(mask, [*[(0, 0)] * (mask.ndim - 1), extra], constant_values=hidden))
