"""mlx-vlm's attention and position kernels."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
from metal.harness import assert_close, randoms
from metal.survey.packages import agree, case, mac
from oracle import exact

BF16, SCALE, EPS = 1e-2, 0.1, 1e-5


def attend(q, k, v, allowed=True):
    q, k, v = (exact(each) if isinstance(each, mx.array) else each for each in (q, k, v))
    weights = np.exp(SCALE * q @ k.swapaxes(-1, -2)) * allowed
    return weights / weights.sum(-1, keepdims=True) @ v


def chosen(indices, keys, block=1):
    return (np.arange(keys) // block == np.array(indices)[..., None]).any(-2)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


@case(("tokens",), ("blocks",), ("qsa",))
def sparse_attention(kind):
    q, k, v = randoms((1, 2, 2, 64), (1, 1, 64, 64), (1, 1, 64, 64))
    indices, ends = mx.array([[[1, 9], [3, 12]]]), mx.array([[64, 64]])
    if kind == "tokens":
        got = mac("sparse_attention").indexed_sparse_attention(q, k, v, indices, SCALE)
    elif kind == "blocks":
        launcher = mac("minimax_m3_vl.language")._minimax_m3_sparse_prefill_attention
        got = launcher(q, k, v, indices[None], ends - 1, SCALE, 4)
    else:
        got = mac("qwen4_exp.qsa_kernel").qsa_sparse_attention(q, k, v, indices, ends, scale=SCALE, block_size=4)
    assert_close(got, attend(q, k, v, chosen(indices, 64, 1 if kind == "tokens" else 4)), BF16)


@case((50,), (1100,))
def ragged_decode(keys):
    q, k, v = randoms((2, 2, 1, 64), (2, 1, keys + 7, 64), (2, 1, keys + 7, 64))
    k, v = k[:, :, :keys], v[:, :, :keys]  # Views, as a cache gives.
    got = mac("qwen3_5.language")._qwen3_5_ragged_decode_attention(q, k, v, [0, 9], SCALE)
    assert_close(got, attend(q, k, v, np.arange(keys) >= np.reshape([0, 9], (2, 1, 1, 1))), BF16)


@case((1,), (2,))
def latent_attention(tokens):
    q, k = randoms((1, 2, tokens, 48), (1, 1, 20, 48))
    indices, mask = mx.array([[[1, 9, 4, 15, 7], [3, 12, 0, 2, 19]][:tokens]]), np.arange(20) != 9
    parts = q[..., :40], q[..., 40:], k[..., :40], k[..., 40:]
    wide_mask = mx.broadcast_to(mx.array(mask), (1, 1, tokens, 20))
    if tokens == 1:
        got = mac("mistral_large4.mla_kernel").sparse_mla(*parts, indices[0], wide_mask, SCALE, 2)
    else:
        got = mac("mistral_large4.block_mla_kernel").block_sparse_mla(*parts, indices, wide_mask, SCALE, [5, 5], 2)
    assert_close(got, attend(q, k, parts[2], chosen(indices, 20) & mask), BF16)


@case()
def indexer():
    q, pooled, weights = randoms((1, 3, 2, 16), (1, 40, 16), (1, 2, 3), dtype=mx.float32)
    expected = np.einsum("bhlp,blh->blp", (exact(q) @ exact(pooled)[0].T).clip(0), exact(weights)) * SCALE
    assert_close(mac("longcat_flash_sparse.indexer_kernel").indexer_dense_scores(q, pooled, weights, SCALE), expected)


@case((False,), (True,))
def banded_mask(with_keys):
    rel, projection, keys = randoms((1, 5, 2, 4), (4, 6), (1, 1, 11, 2), dtype=mx.float32)

    def run(module):
        return mx.maximum(
            module.banded_additive_mask(rel, projection, 6, 11, 9, 6, None, keys if with_keys else None), -9
        )

    agree("inkling.language", run, 1e-4)


@case()
def clipped_heads():
    arrays = randoms((1, 2, 2, 128), (1, 2, 1, 128), (1, 2, 1, 128), (1, 2, 2, 16), (2, 128), (2, 16))
    q, k, v, r, q_scale, r_scale = map(exact, arrays)

    def clip(x, limit):
        return x * np.minimum(1, limit / np.linalg.norm(x, axis=-1, keepdims=True))

    got = mac("inkling2.kernels").prepare_attention_heads(*arrays, 11.0, 3.0, EPS)
    assert_close(got, [clip(q * q_scale, 11), clip(k, 11), rms(v), clip(r * r_scale, 3)], BF16)


@case(("half_split",), ("even_odd",))
def rotary(pairing):
    module = mac("rope_utils")
    q, k, cos, sin, frequencies = randoms((1, 2, 3, 16), (1, 1, 3, 16), (1, 3, 12), (1, 3, 12), (6,), dtype=mx.float32)
    arguments = q, k, mx.arange(9).reshape(3, 1, 3), frequencies, mx.arange(6) % 3, pairing
    got = module._fast_mrope_apply(module._mrope_apply_kernel(12, 3, pairing), *arguments)
    assert_close(got, module._mrope_apply(*arguments))
    options = {"pairing": pairing, "cos_layout": "half", "sectioned": False, "mrope_section": None}
    kernel = module._rotary_apply_kernel(12, pairing, 3, False, "half")
    got = module._fast_rotary_apply(kernel, q, k, cos, sin, **options)
    assert_close(got, module._precomputed_rotary(q, k, cos, sin, **options))


@case((False,), (True,))
def flux_norm_and_rope(double):
    module = mac("bonsai.klein_fast.blocks")
    spec = SimpleNamespace(dim=128, num_heads=2, head_dim=64, rms_norm_eps=EPS, qkv_mlp_out_dim=384)
    fused, *scales, cos, sin = randoms((1, 5, 384), (64,), (64,), (5, 32), (5, 32))
    if double:
        kernel, inputs = module._get_fused_double_norm_rope_kernel(spec, 3, 2), [fused[:, 2:], fused[:, :2], *scales]
    else:
        kernel, inputs = module._get_fused_single_norm_rope_kernel(spec, 5), [fused]
    got = kernel(
        inputs=[*inputs, *scales, cos, sin],
        template=[("T", mx.bfloat16)],
        grid=(320, 1, 1),
        threadgroup=(32, 1, 1),
        output_shapes=[(1, 2, 5, 64)] * 3,
        output_dtypes=[mx.bfloat16] * 3,
    )
    *turning, v = exact(fused).reshape(1, 5, 3, 2, 64).transpose(2, 0, 3, 1, 4).copy()
    turn = exact(cos) + 1j * exact(sin)
    turned = [
        ((rms(x) * exact(scale)).view(complex) * turn).view(float) for x, scale in zip(turning, scales, strict=True)
    ]
    assert_close(got, [*turned, v], BF16)


@case()
def temporal_states():
    middle, final, initial = randoms((3, 2, 5), (3, 5), (3, 5))
    got = mac("mlx_vlm.speculative.cache_kernels").select_temporal_states(middle, final, initial, [0, 2, 3], 3)
    assert_close(got, [exact(initial)[0], exact(middle)[1, 1], exact(final)[2]], 0)


@case()
def rotating_cache():
    old, new = randoms((2, 1, 5, 4), (2, 1, 2, 4))
    got = mac("mlx_vlm.speculative.cache_kernels")._rotating_prefix_kernel()(
        inputs=[old, old, new, new, mx.array([2, 1]), mx.array([4, 1, 3])],
        template=[("KEEP", 2), ("OUTLEN", 6), ("ROTATED", True)],
        grid=(48, 1, 1),
        threadgroup=(256, 1, 1),
        output_shapes=[(2, 1, 6, 4)] * 2,
        output_dtypes=[old.dtype] * 2,
    )
    joined = np.concatenate([np.roll(exact(old), -3, 2)[:, :, 1:], exact(new)], 2)
    assert_close(got, [[joined[0], np.roll(joined[1], 1, 1)]] * 2, 0)
