"""The recurrences, norms, image and audio kernels of mlx-vlm and mlx-audio."""

from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
from metal import test_mlx_lm_kernels as shared
from metal.harness import assert_close, randoms
from metal.survey.packages import agree, case, mac, plain
from metal.survey.products import expanded
from oracle import exact, normal

BF16, EPS, LIMIT = 1e-2, 1e-5, (0.001, 100.0)
rms, sigmoid = shared.rms, shared.sigmoid


@case(
    *((f"test_{name}", None) for name in ("expert_routing", "norm_add_norm", "post_expert_norm_combine")),
    *((f"test_{name}", None) for name in ("qk_norm_and_rope", "rms_norm_sigmoid_gate_on_views")),
    ("test_ssm", "ssm"),
    ("test_ssm", "mlx_audio.lm.models.ssm"),
    ("test_rwkv7", "rwkv7.language"),
    ("test_kimi_attention_residuals", "kimi_k3.language"),
    *(
        ("test_gated_delta", module, "gated_delta_kernel", masked, masked)
        for module in ("gated_delta", "qwen3_5.gated_delta", "mlx_audio.lm.models.gated_delta")
        for masked in (False, True)
    ),
)
def as_in_mlx_lm(test, module, *arguments):
    with mock.patch.object(shared, "private_copy", lambda name: mac(module or name.replace("mlx_lm", "mlx_vlm"))):
        getattr(shared, test)(*arguments)


@case()
def gated_delta_states():
    arrays = randoms((1, 3, 1, 32), (1, 3, 1, 32), (1, 3, 2, 8), (1, 3, 2), (1, 3, 2), (2,), (2,), dtype=mx.float32)
    agree("qwen3_5.gated_delta", lambda module: module.gated_delta_update_with_states(*arrays), 1e-4)


@case(("start",), ("verify",))
def mamba(kind):
    mixing = 1, 3, 2, 32
    *arrays, state = randoms((1, 3, 4, 8), (4,), mixing, mixing, (4,), (1, 3, 4), (4,), (1, 4, 8, 32), dtype=mx.float32)
    expected = plain("ssm", lambda module: module.ssm_attn(*arrays, None if kind == "start" else state, LIMIT))
    if kind == "start":
        return assert_close(mac("mlx_audio.lm.models.ssm").ssm_initial_kernel(*arrays, LIMIT), expected)
    module = mac("nemotron_h.speculative_verifier")
    *got, rollback = module._mamba_update_exact(*arrays, state, LIMIT, None)
    assert_close([*got, module.replay_mamba_state(rollback, 3)], [*expected, expected[1]])


@case()
def selective_scan():
    arrays = randoms((2, 3, 20), (2, 3, 20), (20, 4), (2, 3, 4), (2, 3, 4), (20,), dtype=mx.float32, scale=0.5)
    agree("mlx_audio.sts.models.nemotron_reuse.mamba", lambda module: module.selective_scan(*arrays), 1e-4)


@case()
def lstm():
    x, h, cell = randoms((1, 3, 64), (1, 64), (1, 16), dtype=mx.float32)
    i, f, g, o = np.split(exact(x)[:, 1] + exact(h), 4, -1)
    new = sigmoid(f) * exact(cell) + sigmoid(i) * np.tanh(g)
    got = mac("mlx_audio.codec.models.encodec.encodec").lstm_custom(x, h, cell, 1)
    assert_close(got, [sigmoid(o) * np.tanh(new), new])


@case()
def base5_codes():
    numbers = np.random.default_rng(0).integers(0, 5**10, (3, 4, 1), np.uint32)
    packed = mx.array(numbers.view(np.uint8)[..., :3].reshape(3, 12))
    name = "mlx_audio.stt.models.phonon.packed"
    np.testing.assert_array_equal(
        mac(name).unpack_base5_codes(packed, 32), plain(name, lambda module: module.unpack_base5_codes(packed, 32))
    )


@case(("block",), ("kimi",), ("inkling",), ("inkling2",))
def short_convolution(kind):
    tokens = 1 if kind == "kimi" else 3
    x, state, w = randoms((2, tokens, 40), (2, 3, 40), (40, 4, 1), dtype=mx.float32)
    window = np.concatenate([exact(state), exact(x)], 1)
    y = sum(window[:, i : i + tokens] * exact(w)[:, i, 0] for i in range(4))
    layer = SimpleNamespace(training=False, kernel_size=4, conv_idx=0, conv=SimpleNamespace(weight=w))
    if kind == "block":
        got, expected = mac("fast_ops").short_conv_block(x, state, w), [y * sigmoid(y), window[:, -3:]]
    elif kind == "kimi":
        got = mac("kimi_k3.language").ShortConv1d.__call__(layer, x, state, None, None)
        expected = [y * sigmoid(y), window[:, -3:]]
    elif kind == "inkling":
        cache = [state]
        got = [mac("inkling.language").InklingShortConvolution.__call__(layer, x, cache), cache[0]]
        expected = [y + exact(x), window[:, -3:]]
    else:
        got = mac("inkling2.kernels").short_convolution(state, w, x, None, 4, write_window=True)
        expected = [(y + exact(x)) / 5**0.5, window]
    assert_close(got, expected)


@case()
def convolution_history():
    (state, x), mask = randoms((2, 3, 5), (2, 4, 5)), mx.array([[0, 1, 1, 0], [1, 0, 1, 1]], mx.bool_)
    agree("inkling2.language", lambda module: module._conv_state_history(state, x, mask), 0)


@case()
def inkling_routing():
    logits, bias = randoms((3, 42), (40,), dtype=mx.float32)

    def run(module):
        sizes = {"n_routed": 40, "n_shared": 2, "top_k": 4, "intermediate_size": 3}
        scales = {"_wscale": None, "route_scale": 2.0, "global_scale": mx.array([1.5])}
        layer = SimpleNamespace(e_score_correction_bias=bias, **sizes, **scales)
        experts, weights, gamma = module.InklingSparseMoE._route(layer, logits)
        return mx.sort(experts), mx.sort(weights), gamma

    agree("inkling.language", run, 1e-4)


@case(("split",), ("collapse",), ("norm",), ("normalized",), ("expand",))
def hyper_connections(kind):
    x, scale_out, fn = randoms((1, 2, 4, 4096), (4096,), (24, 16384))
    scale, base = randoms((3,), (24,), dtype=mx.float32, scale=0.01)
    mixes = mx.array((rms(exact(x).reshape(1, 2, -1)) @ exact(fn).T).astype(np.float32))
    mixing, name = (mixes, scale, base, 4, 5, EPS), "deepseek_v4.hyper_connection"
    pre, post, comb = plain(name, lambda module: module.hc_split_sinkhorn(*mixing))
    collapsed = (exact(pre)[..., None] * exact(x)).sum(2)
    connection = SimpleNamespace(fn=fn, scale=scale, base=base, sinkhorn_iters=5, hc_eps=EPS)
    norm, normed = SimpleNamespace(weight=scale_out, eps=EPS), rms(collapsed) * exact(scale_out)
    if kind == "expand":
        y, x = x[:, :, 0, :64], x[..., :64]
        return assert_close(mac("fast_ops").exact_hc_expand(y, x, post, comb), expanded(exact(y), x, post, comb), BF16)
    launch, first = {
        "split": (lambda: mac(name).hc_split_sinkhorn(*mixing), pre),
        "collapse": (lambda: mac(name)._hc_kernel(x, x, *mixing), collapsed),
        "norm": (lambda: mac("fast_ops").exact_hc_norm(connection, norm, x, mixes), normed),
        "normalized": (lambda: mac("fast_ops").exact_hc_normalized_norm(connection, norm, x), normed),
    }[kind]
    assert_close(launch(), [first, post, comb], BF16)


@case()
def fp8_round_trip():
    x = normal((5, 96))
    agree("deepseek_v41.fakequant", lambda module: module.fake_quant_fp8_ue8m0(x), 0)


@case()
def expert_sum():
    values, weights = normal((2, 6, 128)), normal((3, 2), mx.float32)
    agree("mistral5.expert_reduce", lambda module: module.reduce_experts(values, weights))


@case((1,), (24,))
def triangular_inverse(heads):
    lower = np.tril(exact(normal((heads, 64, 64))), -1) / 16
    got = mac("mistral5.gdp")._unit_lower_inverse(mx.array(lower.astype(np.float32)))
    assert_close(got, np.linalg.inv(lower + np.eye(64)))


@case(("nearest_interpolate",), ("bicubic_interpolate",), ("grid_sample",), ("separable_interpolate",))
def images(name):
    x, grid, wy, wx = randoms((1, 5, 6, 7), (1, 3, 4, 2), (3, 2), (4, 2), dtype=mx.float32, scale=0.5)
    taps = mx.arange(6).reshape(3, 2) % 5, wy, mx.arange(8).reshape(4, 2) % 6, wx
    arguments = {"grid_sample": [grid], "separable_interpolate": taps}.get(name, [(11, 9)])
    agree("kernels", lambda module: getattr(module, name)(x, *arguments), 1e-4)


@case()
def video_frame():
    y, u, v = np.random.default_rng(0).integers(100, 156, (3, 10, 40), np.uint8)
    meta = {"colorspace": 2, "format": "yuv444p", "depth": 8, "log2_chroma_w": 0, "log2_chroma_h": 0}
    got = mac("embedding_gemma2._video_kernel").yuv_to_rgb([y, u, v], meta)
    bt601 = [[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]]
    assert_close(got, (np.stack([y, u, v], -1) - [16.0, 128, 128]) @ bt601, 2e-2)


@case()
def grammar_mask():
    logits, mask = normal((2, 60)), mx.array([[0x1234567, -5], [-1, 77]])
    agree("mlx_vlm.structured", lambda module: mx.maximum(module._apply_llguidance_mask(logits, mask), -9), 0)
