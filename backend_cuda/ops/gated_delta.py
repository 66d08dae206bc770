"""The gated delta rule, the linear attention of Qwen3.5, Qwen3-Next, Kimi Linear and Ling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any

import mlx.core as mx

from backend_cuda.ops.autodiff import detached, or_zeros
from backend_cuda.ops.formats import FLOATS, cast, require_float
from backend_cuda.ops.gated_delta_launch import DeltaLaunch, result_dtypes
from backend_cuda.runtime import device
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

WIDEST_KEY, WIDEST_GRADIENT_KEY = 512, 256
"""The most that the kernels' registers hold. Wider heads take the plain loop, on the GPU."""


@dataclass(frozen=True)
class DeltaScan:
    """The rule over one sequence whose length is run-time data, in ``integers[0]``.

    ``dtypes`` are those of q, k, v, g, beta and the state.
    """

    dtypes: tuple[mx.Dtype, ...]
    key_heads: int
    heads: int
    dk: int
    dv: int
    per_channel: bool

    def supports(self, gpu: Gpu) -> bool:
        return self.dk <= WIDEST_KEY and all(dtype in FLOATS for dtype in self.dtypes)

    def bind(self, max_tokens: int, gpu: Gpu) -> DeltaLaunch:
        return DeltaLaunch(**vars(self), max_tokens=max_tokens, gpu=gpu)


def gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """Return each token's output and the last state, computed in float32 throughout, as Metal's kernel does.

    q, k: [B, T, Hk, Dk]; v: [B, T, Hv, Dv]; decay g: [B, T, Hv] or [B, T, Hv, Dk]; beta: [B, T, Hv];
    state: [B, Hv, Dv, Dk]; mask: [B, T]. A masked token leaves the state alone and outputs zero.
    """
    batch, tokens, key_heads, dk = q.shape
    heads, dv = v.shape[2:]
    if heads % key_heads or k.shape != q.shape or v.shape[:2] != q.shape[:2] or g.ndim not in (3, 4):
        raise ValueError(f"[gated_delta] Shapes do not fit: q {q.shape}, k {k.shape}, v {v.shape}, g {g.shape}.")
    for operand in (q, k, v, g, beta, state):
        require_float("gated_delta", operand.dtype)
    g = mx.broadcast_to(g, (batch, tokens, heads, dk)[: g.ndim])
    beta, state = mx.broadcast_to(beta, v.shape[:3]), mx.broadcast_to(state, (batch, heads, dv, dk))
    mask = mask if mask is None else mx.broadcast_to(mask.astype(mx.bool_), (batch, tokens))
    if not v.size:
        return v.astype(q.dtype), state
    if device.target() and dk <= WIDEST_KEY:
        return tuple((_launch if transforming() else _forward)(q, k, v, g, beta, state, mask))
    count("reference", "gated_delta")
    return reference(q, k, v, g, beta, state, mask)


def reference(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array, mask: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    """Define the op in plain MLX."""
    out_dtype, state_dtype = _dtypes(q, state)
    q, k, v, g, beta, state = (each.astype(mx.float32) for each in (q, k, v, g, beta, state))
    q, k = (mx.repeat(each, v.shape[2] // each.shape[2], axis=2)[..., None, :] for each in (q, k))
    g = g[..., None, :] if g.ndim == 4 else g[..., None, None]
    outputs = []
    for t in range(v.shape[1]):
        decayed = state * g[:, t]
        change = (v[:, t] - (decayed * k[:, t]).sum(-1)) * beta[:, t, :, None]
        updated = decayed + change[..., None] * k[:, t]
        outputs.append((updated * q[:, t]).sum(-1))
        state = updated if mask is None else mx.where(mask[:, t, None, None, None], updated, state)
    y = mx.stack(outputs, axis=1)
    return (y if mask is None else mx.where(mask[..., None, None], y, 0)).astype(out_dtype), state.astype(state_dtype)


def _dtypes(q: mx.array, state: mx.array) -> tuple[mx.Dtype, mx.Dtype]:
    return result_dtypes(q.dtype, state.dtype)


def _launch_for(operands: Sequence[Any]) -> DeltaLaunch:
    *floats, mask = operands
    q, _, v, g, _, _ = floats
    (_, tokens, key_heads, dk), (heads, dv) = q.shape, v.shape[2:]
    dtypes = tuple(each.dtype for each in floats)
    gpu = device.target()
    assert gpu
    return DeltaLaunch(dtypes, key_heads, heads, dk, dv, g.ndim == 4, tokens, gpu, mask is not None)


def _forward(*operands: Any) -> list[mx.array]:
    q, k, v, g, beta, state, mask = operands
    return _launch_for(operands)(q, k, v, g, beta, state, None, mask)


_launch = mx.custom_function(detached(_forward))


def _gradients(operands: Sequence[Any], cotangents: Sequence[mx.array]) -> list[mx.array]:
    q, k, v, g, beta, state, mask = operands
    (batch, tokens, key_heads, dk), (heads, dv) = q.shape, v.shape[2:]
    threads, each, span = 256, 4 if dk <= 128 else 2, isqrt(tokens)
    rows = threads // 16 * each
    blocks = ceil_div(dv, rows)
    by_key = (batch, tokens, heads, blocks, dk)
    kept = (batch, heads, blocks, ceil_div(tokens, span) + span, rows, 64 * ceil_div(dk, 64))
    kernel = _launch_for(operands).kernel("delta_gradient", THREADS=threads, EACH=each)
    d_q, d_k, d_v, d_g, d_beta, d_state, _ = kernel(
        [q, k, v, g, beta, state, beta if mask is None else mask, *map(cast, cotangents, _dtypes(q, state))],
        [by_key, by_key, v.shape, by_key if g.ndim == 4 else v.shape, v.shape, state.shape, kept],
        [mx.float32, mx.float32, v.dtype, mx.float32, mx.float32, state.dtype, mx.float32],
        [tokens, key_heads, heads, dv, span],
        blocks=(blocks, heads, batch),
        threads=threads,
    )
    d_q, d_k = (terms.reshape(batch, tokens, key_heads, -1, dk).sum(3) for terms in (d_q, d_k))
    gradients = d_q, d_k, d_v, d_g.sum(3), d_beta.sum(3), d_state
    return [cast(gradient, operand.dtype) for gradient, operand in zip(gradients, operands, strict=False)]


@_launch.vjp
def _(operands: Sequence[Any], cotangents: Sequence[mx.array], _outputs: Sequence[mx.array]) -> list[mx.array]:
    *floats, mask = operands
    if floats[0].shape[3] <= WIDEST_GRADIENT_KEY:
        gradients = _gradients(operands, cotangents)
    else:
        gradients = mx.vjp(lambda *each: reference(*each, mask=mask), floats, list(cotangents))[1]  # type: ignore[misc]
    return gradients if mask is None else [*gradients, mx.zeros_like(mask)]


@_launch.jvp
def _(operands: Sequence[Any], tangents: Sequence[Any]) -> list[mx.array]:
    *floats, mask = operands
    changes = list(map(or_zeros, tangents, floats))
    return mx.jvp(lambda *each: reference(*each, mask=mask), floats, changes)[1]  # type: ignore[misc]
