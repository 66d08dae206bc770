"""Attention over a prompt: ``mx.fast.scaled_dot_product_attention``, and the op of compiled prompts.

cuDNN takes tens of milliseconds to plan each new shape, and nearly every prompt has one. For heads wider than 128, and
on sm_75, stock MLX holds every score in memory.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import mlx.core as mx

from backend_cuda.ops.attention_launch import FULL_BUFFERS, AttentionLaunch
from backend_cuda.ops.formats import FLOATS
from backend_cuda.ops.numbers import on_device
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

WIDEST_HEAD = 256
"""The most that the kernel's registers hold."""
_WIDEST_FOR_CUDNN = 128

_launch = lru_cache(64)(AttentionLaunch)  # Every layer of a model asks for the same one.


@dataclass(frozen=True)
class CausalAttention:
    """Attention of new tokens over a KV buffer that already holds them, with the lengths as run-time data.

    The query at row i of the buffer sees the keys j with i - window < j <= i. ``integers[0]`` is the number of new
    tokens, and ``integers[position_slot]`` is the row of the first.
    """

    dtype: mx.Dtype
    heads: int
    key_heads: int
    dk: int
    dv: int
    scale: float
    window: int | None
    sinks: bool
    position_slot: int

    def supports(self, gpu: Gpu) -> bool:
        return _kernel_takes(self.dtype, self.dk, self.dv, self.scale, gpu)

    def bind(self, max_tokens: int, gpu: Gpu) -> AttentionLaunch:
        return AttentionLaunch(**vars(self), max_tokens=max_tokens, gpu=gpu)


def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Attend as ``mx.fast.scaled_dot_product_attention`` does."""
    out = stock.attention(q, k, v, **options)  # Unevaluated, it checks the arguments.
    if q.shape[2] < 2 or options.get("stream") is not None or not (gpu := device.target()) or transforming():
        return out
    (batch, heads, queries, dk), (_, key_heads, _, dv) = q.shape, v.shape
    scale, sinks, window = float(options["scale"]), options.get("sinks"), options.get("window_size", -1)
    mask = options.get("mask")
    causal = isinstance(mask, str) and mask == "causal"
    if isinstance(mask, str):
        mask = None
    if not causal and mask is None and gpu.arch >= 80 and max(dk, dv) <= _WIDEST_FOR_CUDNN:
        return out  # The caller is an encoder or a diffusion model, whose shapes recur and so repay a plan.
    if window != -1 and not (causal and window > 0):
        return out
    same_types = q.dtype == k.dtype == v.dtype == out.dtype
    if not (same_types and _kernel_takes(q.dtype, dk, dv, scale, gpu) and _shapes_fit(q, k, v, causal, mask)):
        return out

    if mask is not None and mask.dtype != mx.bool_:
        mask = mask.astype(q.dtype)
    launch = _launch(
        q.dtype,
        heads,
        key_heads,
        dk,
        dv,
        scale,
        window=None if window == -1 else window,
        sinks=sinks is not None,
        position_slot=FULL_BUFFERS,
        max_tokens=queries,
        gpu=gpu,
        batch=batch,
        causal=causal,
        mask_dtype=None if mask is None else mask.dtype,
    )
    unread = on_device(0.0, q.dtype)
    # Attention layers transpose before and after this, so neither swap needs a copy.
    return launch(q.swapaxes(1, 2), k, v, unread, sinks, mask=mask).swapaxes(1, 2)


def _kernel_takes(dtype: mx.Dtype, dk: int, dv: int, scale: float, gpu: Gpu) -> bool:
    """The scale must be positive, because each row's maximum is found before it is applied."""
    on_tensor_cores = dtype in FLOATS and not hi_lo_parts(dtype, gpu)
    return on_tensor_cores and dk % 32 == 0 and dv % 64 == 0 and max(dk, dv) <= WIDEST_HEAD and scale > 0


def _shapes_fit(q: mx.array, k: mx.array, v: mx.array, causal: bool, mask: mx.array | None) -> bool:
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if not (q.size and v.size) or k.shape[:3] != v.shape[:3] or (causal and queries > keys):
        return False
    if mask is not None and (mask.shape[-1:] != (keys,) or mask.size >= 2**31):
        return False
    return batch * heads * (queries + 128) < 2**30  # Rows, padded to whole tiles, are counted in 32 bits.
