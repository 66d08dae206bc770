"""mlx-vlm's and mlx-audio's copies of mlx-lm's layers take our kernels, and keep their results."""

import inspect
from importlib import import_module

import mlx.core as mx
import mlx.nn as nn
import pytest
from metal.conftest import metal  # noqa: F401
from metal.harness import assert_close, randoms, runs_kernels
from tiny_models import on_the_cpu

import backend_cuda

pytestmark = pytest.mark.usefixtures("uncompiled")
every_way, with_metal = runs_kernels
QWEN = "mlx_vlm.models.qwen3_5.gated_delta"


def both(module, name):
    """Return a function as it is patched, and a caller of the package's own that runs on the CPU."""
    pytest.importorskip(module.partition(".")[0])
    patched = getattr(import_module(module), name)
    assert inspect.unwrap(patched) is not patched

    def original(*args, **kwargs):
        with on_the_cpu():
            mx.eval(result := inspect.unwrap(patched)(*args, **kwargs))
        return result

    return patched, original


def delta_operands(tokens=5):
    keys, values, gates = (2, tokens, 2, 32), (2, tokens, 4, 32), (2, tokens, 4)
    q, k, v, g, beta, state = randoms(keys, keys, values, gates, gates, (2, 4, 32, 32), dtype=mx.float32, scale=0.2)
    return q, k, v, mx.sigmoid(g), mx.sigmoid(beta), state


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("mlx_vlm.models.gated_delta", "gated_delta_ops"),
        ("mlx_audio.lm.models.gated_delta", "gated_delta_ops"),
        (QWEN, "gated_delta_ops"),
        (QWEN, "gated_delta_chunked"),
    ],
)
def test_the_delta_rule_is_one_op(backend, module, name):
    patched, original = both(module, name)
    assert_close(patched(*delta_operands()), original(*delta_operands()))
    counts = backend_cuda.stats()["reference" if backend == "reference" else "kernels"]
    assert sum(count for label, count in counts.items() if "delta" in label) == 1


@pytest.mark.parametrize("steps", [0, 2, 3])
def test_the_delta_rule_keeps_the_states_that_speculation_asks_for(backend, steps):
    patched, original = both(QWEN, "_gated_delta_with_states_ops")
    arguments = *delta_operands(3), mx.array([[False, True, True], [True] * 3]), steps
    for ours, theirs in zip(patched(*arguments), original(*arguments), strict=True):
        assert ours.shape == theirs.shape and mx.allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("sinks", [None, (4,), (1, 4, 3, 1)])
def test_attention_on_a_quantized_cache(backend, sinks):
    patched, original = both("mlx_vlm.models.base", "quantized_scaled_dot_product_attention")
    q, k, v, *sinks = randoms((1, 4, 3, 64), *[(1, 2, 7, 64)] * 2, *[sinks] * bool(sinks), dtype=mx.float32)
    mx.eval(packed := [tuple(mx.quantize(each, 64, 8)) for each in (k, v)])
    ours, theirs = (attend(q + 0, *packed, 0.1, "causal", 64, 8, *sinks) for attend in (patched, original))
    assert mx.allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("tokens", [4, 40])
def test_experts_take_all_tokens_at_once(backend, tokens, monkeypatch):
    layers = pytest.importorskip("mlx_vlm.models.switch_layers")
    nn.quantize(experts := layers.SwitchGLU(64, 64, 8).eval())
    x, weights, shared = randoms((1, tokens, 64), (1, tokens, 2), (1, tokens, 64), dtype=mx.float32)
    arguments = x, mx.arange(2 * tokens).reshape(1, tokens, 2) * 3 % 8, weights, shared
    monkeypatch.setenv("EDGE0_STEP", "0")
    calls, gather_qmm = [], mx.gather_qmm
    with monkeypatch.context() as patch:
        patch.setattr(mx, "gather_qmm", lambda *args, **kwargs: calls.append(0) or gather_qmm(*args, **kwargs))
        mx.eval(ours := experts(*arguments))
    assert len(calls) == 3
    backend_cuda.deactivate()
    with mx.stream(mx.cpu):
        assert mx.allclose(ours, experts(*arguments), atol=1e-4)


@every_way
@with_metal
@pytest.mark.parametrize("module", ["mlx_vlm.models.ssm", "mlx_audio.lm.models.ssm"])
def test_mamba_2_takes_its_kernel(module):
    patched, original = both(module, "ssm_update")
    mixing = 2, 1, 2, 32
    arrays = randoms((2, 1, 4, 8), (4,), mixing, mixing, (4,), (2, 1, 4), (4,), (2, 4, 8, 32), dtype=mx.float32)
    outputs = patched(*arrays)
    assert backend_cuda.stats()["kernels"] == {"metal_ssm_kernel": 1}
    assert_close(outputs, original(*arrays))


@every_way
@with_metal
@pytest.mark.parametrize("batch", [1, 2])
def test_encodec_takes_its_kernel_for_one_sequence(batch):
    patched, original = both("mlx_audio.codec.models.encodec.encodec", "lstm_fallback")
    arrays = randoms((batch, 3, 4 * 24), (batch, 4 * 24), (batch, 24), dtype=mx.float32)
    outputs = patched(*arrays, 2)
    assert ("metal_lstm" in backend_cuda.stats()["kernels"]) == (batch == 1)
    assert_close(outputs, original(*arrays, 2))


def test_mamba_1_takes_its_kernel(gpu):
    mamba = pytest.importorskip("mlx_audio.sts.models.nemotron_reuse.mamba")
    x, dt, a, b, c, d = randoms((2, 9, 24), (2, 9, 24), (24, 16), (2, 9, 16), (2, 9, 16), (24,), dtype=mx.float32)
    mx.eval(arrays := (x, abs(dt), -abs(a), b, c, d))
    output = mamba.selective_scan(*arrays)
    assert "metal_reuse_selective_scan" in backend_cuda.stats()["kernels"]
    with on_the_cpu():
        assert_close([output], [mamba.selective_scan(*arrays)])
