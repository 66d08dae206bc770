"""The faults of ``mx.fast.scaled_dot_product_attention``. Windows of a cache are repaired in :mod:`offsets`."""

from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import (
    MAX_BLOCKS,
    Op,
    dense_heads,
    fresh,
    in_pieces,
    reaches_cuda,
    rerouting,
    shape_of,
    with_dense_gradient,
)
from backend_cuda.repairs.offsets import CACHE_STEP, capacities
from backend_cuda.runtime.exporting import exporting
from backend_cuda.runtime.tracing import transforming

_FEW_QUERIES, _MAX_SEQUENCES = 3, MAX_BLOCKS // 32
"""The kernel for a few queries may give each sequence 32 blocks."""
_TILE = 128
"""cuDNN makes the gradient when the queries fill its tiles."""

Attend = partial[mx.array]


def attention(original: Op) -> Op:
    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        stream = options.get("stream")
        if options.get("force_fused") and reaches_cuda(stream):
            del options["force_fused"]  # Metal fuses more shapes. Here each that has a fused kernel gets it anyway.
        by_cudnn = False  # Whether it may make a gradient.
        if type(q) is mx.array and q.ndim == 4 and (queries := shape_of(q)[2]) > 1 and reaches_cuda(stream):
            if exporting():  # A function is repaired when it is imported.
                return original(q, k, v, **options)
            if q.itemsize == 2:  # cuDNN's results take the layout of their operands, and cannot be broadcast.
                q, by_cudnn = dense_heads(q, stream), not queries % _TILE and transforming()
                if by_cudnn and shape_of(k)[2:3] == (queries,):
                    k, v = dense_heads(k, stream), dense_heads(v, stream)
        out = original(q, k, v, **options)
        route = _for_gradient if by_cudnn else _route(out, k, v, options.get("mask"))
        if not (route and reaches_cuda(stream) and out.size):
            return out
        with rerouting(stream):
            return route(partial(original, **options), q, k, v)

    return attention


def _route(out: mx.array, k: mx.array, v: mx.array, mask: Any) -> Op | None:
    (batch, _, queries, _), keys = shape_of(out), shape_of(k)[2]
    if queries > _FEW_QUERIES or type(mask) is mx.array:
        return None
    if batch > _MAX_SEQUENCES:
        return _in_batches
    if keys < CACHE_STEP:
        return None
    for_keys, for_values = capacities.get(k, keys), capacities.get(v, keys)
    return None if for_keys == for_values or for_keys % CACHE_STEP or for_values % CACHE_STEP else _over_copies


def _in_batches(attend: Attend, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return in_pieces(attend, _MAX_SEQUENCES, q, k, v)


def _over_copies(attend: Attend, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """MLX reads the values as if their cache had the capacity of the keys'."""
    return attend(q, fresh(k), fresh(v))


def _for_gradient(attend: Attend, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """cuDNN's gradient ignores a window, and MLX uses its plan again for a cotangent of another layout."""
    options = dict(attend.keywords)
    if (window := options.pop("window_size", -1)) > 0:
        options["mask"] = _within(window, options.get("mask"), q.shape[2], k.shape[2])
    attend = partial(attend.func, **options)
    has_half_tile = k.shape[2] % _TILE == _TILE // 2 and not _is_causal(options.get("mask"))
    return with_dense_gradient(_over_whole_tiles(attend, q, k, v) if has_half_tile else attend(q, k, v))


def _is_causal(mask: Any) -> bool:
    return type(mask) is str and mask == "causal"


def _within(window: int, mask: Any, queries: int, keys: int) -> mx.array:
    """Return the mask, which also hides the keys that are ``window`` or more away."""
    ages = mx.arange(keys - queries, keys)[:, None] - mx.arange(keys)
    seen = (ages < window) & (ages > (-1 if _is_causal(mask) else -window))
    return mx.where(seen, mask, False if mask.dtype == mx.bool_ else -mx.inf) if isinstance(mask, mx.array) else seen


def _over_whole_tiles(attend: Attend, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """cuDNN scores the missing half of a tile 0, which overflows beside low scores. So add as many masked keys."""
    mask, extra = attend.keywords.get("mask"), (_TILE // 2, 0)
    mask = mask if isinstance(mask, mx.array) else mx.array(True)
    mask = mx.broadcast_to(mask, (*mask.shape[:-1], k.shape[2]))
    k, v = (mx.pad(each, [(0, 0), (0, 0), extra, (0, 0)]) for each in (k, v))
    hidden = False if mask.dtype == mx.bool_ else -mx.inf
    return attend(q, k, v, mask=mx.pad(mask, [*[(0, 0)] * (mask.ndim - 1), extra], constant_values=hidden))
