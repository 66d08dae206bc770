"""Attention over a prompt: ``mx.fast.scaled_dot_product_attention``, and the ops of compiled prompts.

cuDNN takes tens of milliseconds to plan each new shape, and nearly every prompt or image has one. For float32, for
heads wider than 128, and on sm_75, stock MLX holds every score in memory.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import mlx.core as mx

from backend_cuda.ops.attention_launch import FIXED, KEY_MASK, AttentionLaunch, MaskShape, Place
from backend_cuda.ops.formats import FLOATS
from backend_cuda.ops.numbers import on_device
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming
from backend_cuda.tuning import attention as tuning

_UNIT = 8
"""The kernel copies rows in pieces of this many values."""
_WIDTHS = range(32, 256 + 1, _UNIT)
"""Up to the most that the kernel's registers hold."""
_WIDEST_FOR_CUDNN = 128

_launch = lru_cache(64)(AttentionLaunch)  # Every layer of a model asks for the same one.


@dataclass(frozen=True)
class _Heads:
    dtype: mx.Dtype
    heads: int
    key_heads: int
    dk: int
    dv: int
    scale: float

    def supports(self, gpu: Gpu) -> bool:
        """The scale must be positive, because each row's maximum is found before it is applied."""
        return self.dtype in FLOATS and self.dk in _WIDTHS and self.dv in _WIDTHS and self.scale > 0

    @property
    def plain_places(self) -> tuple[Place, ...]:
        return Place(self.heads * self.dk), Place(self.key_heads * self.dk), Place(self.key_heads * self.dv)


@dataclass(frozen=True)
class CausalAttention(_Heads):
    """Attention of new tokens over a KV buffer that already holds them, with the lengths as run-time data.

    The query at row i of the buffer sees the keys j with i - window < j <= i. ``integers[0]`` is the number of new
    tokens, and ``integers[position_slot]`` is the row of the first.
    """

    window: int | None
    sinks: bool
    position_slot: int

    def bind(self, max_tokens: int, gpu: Gpu) -> AttentionLaunch:
        fields = dict(vars(self))
        fields["key_slot"] = fields.pop("position_slot")
        return AttentionLaunch(**fields, length_slot=0, max_rows=max_tokens, max_tokens=max_tokens, gpu=gpu)


@dataclass(frozen=True)
class RowAttention(_Heads):
    """Attention whose operands all have a row for each token, with one sequence straight after another.

    ``integers[0]`` counts the queries' rows, and ``integers[length_slot]`` those of one sequence. If that slot is
    ``FIXED``, the maxima that ``bind`` takes are the counts. No row past the counts is read.
    """

    causal: bool
    length_slot: int
    mask_dtype: mx.Dtype | None = None
    """Bool, or any float type for an additive mask."""
    mask_shape: MaskShape = KEY_MASK
    """The mask is contiguous at the real sizes."""
    places: tuple[tuple[int, int], ...] | None = None
    """The ``Place`` of each of q, k and v, if they lie beside other columns."""
    window: int | None = None
    """Only if it is causal."""
    sinks: bool = False
    keys: int | None = None
    """For cross-attention, the fixed number of each sequence's keys."""

    def supports(self, gpu: Gpu) -> bool:
        is_aligned = all(size % _UNIT == 0 for place in self.places or () for size in place)
        return super().supports(gpu) and is_aligned and not (self.causal and self.keys)

    def bind(self, max_rows: int, max_tokens: int, max_sequences: int, gpu: Gpu) -> AttentionLaunch:
        fields = dict(vars(self))
        fields |= {"max_rows": max_rows, "max_tokens": max_tokens, "max_sequences": max_sequences}
        fields["places"] = tuple(Place(*each) for each in self.places or self.plain_places)
        keys = fields.pop("keys")
        key_slot = FIXED if keys else self.length_slot
        return AttentionLaunch(**fields, key_slot=key_slot, max_keys=keys or max_tokens, gpu=gpu)


def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Attend as ``mx.fast.scaled_dot_product_attention`` does."""
    out = stock.attention(q, k, v, **options)  # Unevaluated, it checks the arguments.
    if q.shape[2] < 2 or options.get("stream") is not None or not (gpu := device.target()) or transforming():
        return out
    (batch, heads, queries, dk), (_, key_heads, keys, dv) = q.shape, v.shape
    shape = _Heads(out.dtype, heads, key_heads, dk, dv, float(options["scale"]))
    mask, sinks, window = options.get("mask"), options.get("sinks"), options.get("window_size", -1)
    causal = isinstance(mask, str) and mask == "causal"
    if isinstance(mask, str):
        mask = None
    if not causal and mask is None and _repays_cudnn(shape, batch * queries * keys, gpu):
        return out
    if window != -1 and not (causal and window > 0):
        return out
    if not (shape.supports(gpu) and _shapes_fit(q, k, v, causal, mask)):
        return out

    q, k, v = (each.astype(out.dtype) for each in (q, k, v))
    if mask is not None and mask.dtype != mx.bool_:
        mask = mask.astype(q.dtype)
    by_token = not causal and queries == keys  # Then they come from this call's projections, not from a cache.
    launch = _launch(
        **vars(shape),
        window=None if window == -1 else window,
        sinks=sinks is not None,
        length_slot=FIXED,
        key_slot=FIXED,
        max_rows=batch * queries,
        max_tokens=queries,
        gpu=gpu,
        max_sequences=batch,
        causal=causal,
        mask_dtype=None if mask is None else mask.dtype,
        mask_shape=KEY_MASK if mask is None else tuple(size > 1 for size in (1, 1, 1, *mask.shape)[-4:-1]),
        places=shape.plain_places if by_token else (),
        max_keys=keys if by_token else 0,
    )
    # Attention layers transpose before and after this, so these swaps need no copy.
    if by_token:
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    unread = on_device(0.0, q.dtype)
    rows = launch(q.swapaxes(1, 2), k, v, unread, sinks, mask=mask)
    return rows.reshape(batch, queries, heads, dv).swapaxes(1, 2)


def _repays_cudnn(shape: _Heads, scores: int, gpu: Gpu) -> bool:
    """Take the number of scores in each head."""
    is_fused = gpu.arch >= 80 and not hi_lo_parts(shape.dtype, gpu) and max(shape.dk, shape.dv) <= _WIDEST_FOR_CUDNN
    return is_fused and 2 * scores * shape.heads * (shape.dk + shape.dv) >= tuning.MIN_CUDNN_FLOPS


def _shapes_fit(q: mx.array, k: mx.array, v: mx.array, causal: bool, mask: mx.array | None) -> bool:
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if not (q.size and v.size) or k.shape[:3] != v.shape[:3] or (causal and queries > keys):
        return False
    if mask is not None and mask.shape[-1:] != (keys,):
        return False
    return batch * heads * (queries + 128) < 2**30  # Rows, padded to whole tiles, are counted in 32 bits.
