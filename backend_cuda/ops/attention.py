"""``mx.fast.scaled_dot_product_attention`` for prompts.

cuDNN takes tens of milliseconds to plan each new shape, and nearly every prompt has one. For heads wider than 128, and
on sm_75, stock MLX holds every score in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS, cast
from backend_cuda.ops.numbers import on_device
from backend_cuda.ops.plan import tensor_terms
from backend_cuda.runtime import device, stock
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

_WIDEST, _QUERIES = 256, 128
_NO_WINDOW = 2**30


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
        typed = self.dtype in FLOATS and not tensor_terms(self.dtype, gpu)
        return typed and self.dk % 32 == self.dv % 64 == 0 and max(self.dk, self.dv) <= _WIDEST

    def bind(self, max_tokens: int, gpu: Gpu) -> "BoundAttention":
        return BoundAttention(self, max_tokens, gpu)


@dataclass(frozen=True)
class BoundAttention:
    """The launch for up to ``max_tokens`` tokens."""

    op: CausalAttention
    max_tokens: int
    gpu: Gpu

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        op, gpu = self.op, self.gpu
        step, resident = _tiles(op.dk + op.dv, gpu)
        sizes = {"DK": op.dk, "DV": op.dv, "QUERIES": _QUERIES, "KEYS": step, "BLOCKS": resident}
        flags = {"CAUSAL": True, "MASKED": False, "SINKS": op.sinks, "HOPPER": gpu.hopper}
        return (kernel("attention/attention", gpu, **sizes, H=op.dtype, MASK=op.dtype, **flags),)

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        integers: mx.array,
        sinks: mx.array | None,
        after: Sequence[mx.array] = (),
    ) -> mx.array:
        op = self.op
        lengths = [self.max_tokens, k.shape[2], op.position_slot, op.window or _NO_WINDOW]
        [y] = self.kernels[0](
            [q, k, v, q, q if sinks is None else cast(sinks, op.dtype), integers, *(*after, q, q)[:2]],
            [(self.max_tokens, op.heads, op.dv)],
            [op.dtype],
            [*lengths, op.heads // op.key_heads, 0, 0, 0, float(op.scale)],
            blocks=(op.heads, ceil_div(self.max_tokens, _QUERIES), 1),
            threads=2 * _QUERIES,
            shared=4 * _tiles(op.dk + op.dv, self.gpu)[0] * (ceil_div(op.dk, 64) * 64 + op.dv),
        )
        return y


def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Attend as ``mx.fast.scaled_dot_product_attention`` does."""
    out = stock.attention(q, k, v, **options)  # Unevaluated, it checks the arguments.
    if q.shape[2] < 2 or options.get("stream") is not None or not (gpu := device.target()) or transforming():
        return out
    if options.get("window_size", -1) != -1:
        return out
    mask, sinks = options.get("mask"), options.get("sinks")
    causal, mask = (mask == "causal", None) if isinstance(mask, str) else (False, mask)
    # With no mask, the caller is an encoder or a diffusion model, whose shapes recur and so repay a plan.
    suits_cudnn = not causal and mask is None and gpu.arch >= 80 and max(q.shape[3], v.shape[3]) <= 128
    if suits_cudnn or out.dtype != q.dtype or not _fits(q, k, v, causal, mask, gpu):
        return out
    (batch, heads, queries, dk), (_, key_heads, keys, dv) = q.shape, v.shape
    mask = mask if mask is None or mask.dtype == mx.bool_ else mask.astype(q.dtype)
    shape = (1, 1, 1, 1, *(() if mask is None else mask.shape))[-4:]
    strides = [prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in range(3)]
    step, resident = _tiles(dk + dv, gpu)
    types = {"H": q.dtype, "MASK": q.dtype if mask is None else mask.dtype}
    flags = {"CAUSAL": causal, "MASKED": mask is not None, "SINKS": sinks is not None, "HOPPER": gpu.hopper}
    unread = on_device(0.0, q.dtype)
    x = q.swapaxes(1, 2)  # Attention layers transpose before and after this, so neither needs a copy.
    [y] = kernel(
        "attention/attention", gpu, DK=dk, DV=dv, QUERIES=_QUERIES, KEYS=step, BLOCKS=resident, **types, **flags
    )(
        [x, k, v, *(unread if each is None else each for each in (mask, cast(sinks, q.dtype))), unread, unread, unread],
        [(batch, queries, heads, dv)],
        [q.dtype],
        [queries, keys, -1, _NO_WINDOW, heads // key_heads, *strides, float(options["scale"])],
        blocks=(heads, ceil_div(queries, _QUERIES), batch),
        threads=2 * _QUERIES,
        shared=4 * step * (ceil_div(dk, 64) * 64 + dv),
    )
    return y.swapaxes(1, 2)


def _tiles(width: int, gpu: Gpu) -> tuple[int, int]:
    """Return the keys that a block takes at a time, and the blocks on a multiprocessor. Registers limit both."""
    if gpu.hopper:
        return (64, 2) if width <= 128 else (128 if width <= 320 else 64, 1)
    return 64 if width <= 256 else 32, 1


def _fits(q: mx.array, k: mx.array, v: mx.array, causal: bool, mask: mx.array | None, gpu: Gpu) -> bool:
    (batch, _, queries, dk), (_, _, keys, dv) = q.shape, v.shape
    typed = q.dtype == k.dtype == v.dtype and q.dtype in FLOATS and not tensor_terms(q.dtype, gpu)
    wide = dk % 32 == dv % 64 == 0 and max(dk, dv) <= _WIDEST and k.shape[:3] == v.shape[:3]
    bounded = q.size * v.size > 0 and batch < 2**16 and batch * queries < 2**21 and not (causal and queries > keys)
    return typed and wide and bounded and (mask is None or (mask.shape[-1:] == (keys,) and mask.size < 2**31))
