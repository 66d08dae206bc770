"""Every Metal kernel in the installed mlx-lm, through its own launcher, against its plain-op twin or NumPy."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from metal.harness import assert_close, floats, on_a_mac, on_cpu, private_copy, randoms, runs_kernels
from oracle import exact, normal

import backend_cuda

pytestmark = [*runs_kernels, pytest.mark.usefixtures("uncompiled")]
BF16 = 1e-2
EPS = 1e-5


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_no_file_with_a_kernel_is_left_out():
    files = {path.stem for path in Path(mlx_lm.__file__).parent.rglob("*.py") if "metal_kernel(" in path.read_text()}
    assert files and all(f'.{name}")' in Path(__file__).read_text() for name in files)


@pytest.mark.parametrize(("dtype", "invert"), [(mx.bfloat16, True), (mx.float32, False)])
def test_bitnet(dtype, invert):
    layer = private_copy("mlx_lm.models.bitlinear_layers").BitLinear(256, 12, False, invert)
    codes = np.random.default_rng(0).integers(0, 3, (4, 3, 256), np.uint8)
    layer.weight = mx.array(sum(codes[i] << 2 * i for i in range(4)))
    layer.weight_scale, x = mx.array([4], dtype), normal((2, 1, 256), dtype)
    assert_close(layer(x), exact(x) @ (codes.reshape(12, 256) - 1.0).T * (0.25 if invert else 4), BF16)


def test_ssm():
    ssm = private_copy("mlx_lm.models.ssm")
    arrays = randoms((2, 1, 4, 12), (4,), (2, 1, 2, 64), (2, 1, 2, 64), (4,), (2, 1, 4), (4,), (2, 4, 12, 64))
    limit = 0.001, 100.0
    assert_close(ssm.ssm_update_kernel(*arrays, limit), on_cpu(lambda: ssm.ssm_attn(*floats(arrays), limit)), BF16)


def test_rwkv7():
    rwkv = private_copy("mlx_lm.models.rwkv7")
    arrays = randoms(*[(2, 3, 2, 32)] * 6, (2, 2, 32, 32), dtype=mx.float16, scale=0.3)
    y, state = on_cpu(lambda: rwkv.Rwkv7TimeMixing._wkv7(None, *floats(arrays)))
    assert_close(rwkv.wkv7_kernel(*arrays), [exact(y).reshape(arrays[0].shape), state], 1e-3)


@pytest.mark.parametrize(
    ("launcher", "per_channel", "masked"),
    [
        *(("gated_delta_kernel", per_channel, masked) for per_channel in (False, True) for masked in (False, True)),
        ("gated_delta_kernel_unpacked", False, False),
        ("gated_delta_kernel_xtree", False, False),
    ],
)
def test_gated_delta(launcher, per_channel, masked):
    module = private_copy("mlx_lm.models.gated_delta")
    if not hasattr(module, launcher):
        pytest.skip(f"this version has no {launcher}")
    q, k, v, beta = randoms((2, 3, 1, 128), (2, 3, 1, 128), (2, 3, 2, 8), (2, 3, 2), scale=0.3)
    g, state = randoms((2, 3, 2, 128)[: 3 + per_channel], (2, 2, 8, 128), dtype=mx.float32)
    keep = np.array([[0, 1, 1], [1, 1, 0]], bool) | (not masked)
    arrays, mask = (q, k, v, g, beta, state), mx.array(keep) if masked else None
    y, new_state = getattr(module, launcher)(*arrays, mask)
    expected = on_cpu(lambda: module.gated_delta_ops(*floats(arrays), mask))
    assert np.linalg.norm((exact(y) - exact(expected[0]))[keep]) < BF16 * np.linalg.norm(exact(expected[0])[keep])
    assert_close(new_state, expected[1], BF16)


@pytest.mark.parametrize("loss", ["kl_div_loss", "js_div_loss"])
def test_losses_and_their_gradients(loss, metal):
    translate = mx.fast.metal_kernel

    def with_barriers(*, source, **arguments):
        # These kernels overwrite threadgroup memory soon after reading it, with no barrier between. A GPU runs its
        # SIMD groups side by side and gets away with that. The emulator runs one at a time, so as to expose it.
        write = "if (simd_lane_id == 0)"
        return translate(
            source=source.replace(write, f"threadgroup_barrier(mem_flags::mem_none); {write}"), **arguments
        )

    with mock.patch.object(mx.fast, "metal_kernel", with_barriers if metal == "emulated" else translate):
        function = getattr(private_copy("mlx_lm.tuner.losses"), loss)
    q, p = randoms((2, 4500), (2, 4500), dtype=mx.float32 if loss == "kl_div_loss" else mx.float16)

    def both(q, p):
        return [each for (each,) in mx.vjp(lambda q: function(q, p), [q], [mx.array([100, 200], q.dtype)])]

    with on_a_mac():
        got = both(q, p)
    assert_close(got, on_cpu(lambda: both(*floats((q, p)))), 2e-3)


def test_kimi_attention_residuals():
    kimi = private_copy("mlx_lm.models.kimi_k3")
    raw, inv_rms, partial, w = randoms((3, 1, 2, 600), (3, 1, 2), (1, 2, 600), (600,), scale=0.3)
    inv_rms, w = floats((inv_rms, w))
    with on_a_mac():
        got = kimi._attn_res_mix(SimpleNamespace(raw=raw, inv_rms=inv_rms), partial, w, EPS)
    assert_close(got, on_cpu(lambda: kimi._attn_res_combine(raw, inv_rms, partial, w, EPS)), BF16)


def test_deepseek_takes_its_kernel_outside_derivatives():
    deepseek = pytest.importorskip("mlx_lm.models.deepseek_v41")
    comb = mx.array(np.random.default_rng(0).random((3, 4, 4), np.float32))

    def normalized(x):
        return deepseek._sinkhorn(x, iters=5, eps=mx.array([EPS]))

    [expected], gradients = on_cpu(lambda: mx.vjp(normalized, [comb], [comb]))
    with mock.patch.object(mx, "gpu", mx.default_device()):
        assert_close(normalized(comb), expected)
        assert_close(mx.vjp(normalized, [comb], [comb])[1], gradients)
    assert backend_cuda.stats()["kernels"]["metal_deepseek_v41_sinkhorn"] == 1


def test_deepseek_sinkhorn():
    sinkhorn = private_copy("mlx_lm.models.deepseek_v41")._sinkhorn
    comb, eps = mx.array(np.random.default_rng(0).random((300, 4, 4), np.float32)), mx.array([EPS])
    with on_a_mac():
        got = sinkhorn(comb, iters=5, eps=eps)
    assert_close(got, on_cpu(lambda: sinkhorn(comb, iters=5, eps=eps)))


def test_expert_routing():
    logits, bias = randoms((11, 70), (70,), dtype=mx.float32)
    route = private_copy("mlx_lm.kernels.expert_routing").expert_routing
    experts, weights = route(logits, bias, top_k=4, multiplier=0.5, score_eps=EPS, route_scale=2.0)
    scores = sigmoid(exact(logits) / 2)
    best = np.argsort(-scores - exact(bias))[:, :4]
    chosen = np.take_along_axis(scores, best, -1)
    assert experts.tolist() == best.tolist()
    assert_close(weights, 2 * chosen / (chosen.sum(-1, keepdims=True) + EPS))


def test_norm_add_norm():
    module = private_copy("mlx_lm.kernels.norm_add_norm")
    branch, stream, alpha, beta, post, pre = randoms((3, 530), (3, 530), *[(530,)] * 4)
    stream, norm = stream.astype(mx.float32), SimpleNamespace(weight=pre, eps=EPS)
    options = {"alpha": alpha, "beta": beta, "post_weight": post, "post_eps": EPS}
    total = exact(alpha) * exact(stream) + exact(beta) * rms(exact(post) * exact(branch))
    new_stream, normed = module.norm_add_norm(branch, stream, next_norm=norm, **options)
    assert_close([new_stream, normed], [total, rms(total) * exact(pre)], BF16)
    assert_close(module.norm_add_norm(branch, stream, next_norm=None, **options)[0], total, BF16)
    assert_close(module.pre_norm(new_stream, norm, dtype=mx.bfloat16), normed, 0)


def test_post_expert_norm_combine():
    experts, weights, scale = randoms((2, 3, 300), (2, 3), (300,))
    combine = private_copy("mlx_lm.kernels.post_expert_norm_combine").post_expert_norm_combine
    expected = (rms(exact(experts) * exact(scale)) * exact(weights)[..., None]).sum(1)
    assert_close(combine(experts, weights, norm_weight=scale, eps=EPS), expected, BF16)


def test_qk_norm_and_rope():
    qkvg = normal((2, 3, 6 * 48))
    options = {"n_heads": 2, "n_kv_heads": 1, "head_dim": 48, "eps": EPS, "query_scale": 0.5}
    normed = rms(exact(qkvg).reshape(2, 3, 6, 48)[:, :, :3]) * [[0.5], [0.5], [1]]
    assert_close(private_copy("mlx_lm.kernels.qk_norm").qk_norm(qkvg, **options), np.split(normed, [2], 2), BF16)

    angles = (np.array([[5], [9000]]) + np.arange(3))[..., None, None] * 1e4 ** -(np.arange(24) / 24)
    turned = (normed.view(complex) * np.exp(1j * angles)).view(float)
    rope = private_copy("mlx_lm.kernels.qk_norm_rope").qk_norm_rope
    assert_close(rope(qkvg, rope_base=1e4, offset=mx.array([5, 9000]), **options), np.split(turned, [2], 2), BF16)


def test_rms_norm_sigmoid_gate_on_views():
    x, gate = randoms((2, 3, 2, 40), (2, 3, 160))
    gated = private_copy("mlx_lm.kernels.rms_norm_sigmoid_gate").rms_norm_sigmoid_gate
    expected = rms(exact(x)).reshape(2, 3, 80) * sigmoid(exact(gate)[..., 80:])
    assert_close(gated(x.swapaxes(1, 2), gate[..., 80:], eps=EPS), expected, BF16)
