"""``qqmm``, ``gather_qqmm`` and the fused gated activation."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from oracle import DTYPES, E4M3, assert_accurate, exact, normal, rounded, weights

import backend_cuda
from backend_cuda.ops.gated_mxfp8 import ACTIVATIONS, reference
from backend_cuda.runtime import stock

MODES = ("nvfp4", "mxfp8", "mxfp4")


def requantized(array, mode, **scale):
    packed = stock.quantize(mx.contiguous(array), mode=mode, **scale)
    mx.eval(packed)
    return exact(stock.dequantize(*packed, mode=mode, dtype=mx.float32, stream=mx.cpu, **scale))


@pytest.mark.parametrize("mode", MODES)
def test_qqmm(everywhere, mode):
    x, w, dense = normal((2, 3, 64)), weights((32, 64), mode), normal((64, 32), seed=2).T
    assert_accurate(mx.qqmm(x, *w.packed, mode=mode), requantized(x, mode) @ w.dense.T, x.dtype)
    assert_accurate(mx.qqmm(x[0, 0], dense, mode=mode), requantized(x, mode)[0, 0] @ requantized(dense, mode).T)
    assert backend_cuda.stats()["reference" if everywhere == "reference" else "kernels"]["dequantize"] == 2


def test_global_scales(everywhere):
    x, w = normal((3, 64), mx.float16), normal((2, 32, 64), mx.float16, 2)
    of_x, of_w = mx.array(5.0), mx.array(4.5)
    expected = requantized(x, "nvfp4", global_scale=of_x) @ requantized(w, "nvfp4", global_scale=of_w).swapaxes(1, 2)
    assert_accurate(mx.qqmm(x, w[0], global_scale_x=of_x, global_scale_w=of_w), expected[0], x.dtype)
    assert_accurate(mx.gather_qqmm(x, w, global_scale_x=of_x, global_scale_w=of_w), expected, x.dtype)
    packed, each = mx.quantize(w, mode="nvfp4", global_scale=of_w), mx.array([4.5, 9.0])
    out = mx.gather_qqmm(x, *packed, rhs_indices=mx.array([1, 0]), global_scale_x=of_x, global_scale_w=each)
    assert_accurate(out, np.stack([2 * expected[1], expected[0]]))


def test_gather_qqmm(everywhere):
    x, w, lhs, rhs = normal((3, 2, 64)), weights((4, 32, 64), "mxfp8"), [[2], [0]], [3, 1, 1]
    out = mx.gather_qqmm(x, *w.packed, mx.array(lhs), mx.array(rhs), mode="mxfp8")
    assert_accurate(out, requantized(x, "mxfp8")[lhs] @ w.matrices()[rhs], x.dtype)
    with pytest.raises(ValueError, match="not implemented"):
        mx.grad(lambda x: mx.gather_qqmm(x, *w.packed, mx.array(lhs), mx.array(rhs), mode="mxfp8").sum())(x)


@pytest.mark.parametrize("rows", [32, 5])
def test_gradients_of_qqmm_are_quantized_products(backend, rows):
    x, w, cotangent = normal((rows, 64)), normal((32, 64), seed=2), normal((rows, 32), seed=3)

    def product(a, b):
        a, b = (requantized(mx.pad(each, [(0, 0), (0, 32 - each.shape[1])]), "mxfp8") for each in (a, b))
        return a @ b.T

    _, (dx, dw) = mx.vjp(lambda x, w: mx.qqmm(x, w, mode="mxfp8"), [x, w], [cotangent])
    assert_accurate(dx, product(cotangent, w.T))
    assert_accurate(dw, product(cotangent.T, x.T))
    packed = mx.quantize(w, mode="mxfp8")
    _, [dx] = mx.vjp(lambda x: mx.qqmm(x, *packed, mode="mxfp8"), [x], [cotangent])
    assert_accurate(dx, product(cotangent, rounded(requantized(w, "mxfp8"), w.dtype).T))


def test_qqlinear_agrees_with_itself_in_both_modes(backend):
    layer, x = nn.QQLinear(64, 32, mode="mxfp8"), normal((3, 64), mx.float32)
    assert_accurate(layer.train()(x), exact(layer.eval()(x)))
    assert exact(layer(x)).any()


def mxfp8(values):
    """Quantize as MLX does on CUDA: each scale rounds up, and each code to the nearest, with ties to even."""
    groups = values.reshape(-1, 32)
    powers = np.ceil(np.log2(np.maximum(np.abs(groups).max(1, keepdims=True) / 448, 2.0**-127)))
    evens_first = np.r_[0:127:2, 1:127:2]
    codes = evens_first[np.abs(np.abs(groups / 2**powers)[..., None] - E4M3[evens_first]).argmin(-1)]
    return (codes + 128 * np.signbit(groups)).reshape(values.shape), (powers + 127).reshape(*values.shape[:-1], -1)


def as_bytes(codes, scales):
    return np.array(codes).view(np.uint8), np.array(scales)


def test_codes_and_scales_of_every_bfloat16(kernels):
    """At a gate of 32 the activation is exact."""
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = values[np.abs(values) < 1e36]
    values = np.r_[values, np.random.default_rng(0).permutation(values)][: 2560 * 32].reshape(-1, 64)
    values[-3:] = np.linspace(-14, 14, 192).reshape(3, 64) * 2.0 ** -np.arange(0, 16, 0.25)
    up = rounded(values, mx.bfloat16)
    ours = as_bytes(*backend_cuda.gated_mxfp8(mx.full(up.shape, 32, mx.bfloat16), up))
    for mine, expected in zip(ours, mxfp8(32 * exact(up)), strict=True):
        np.testing.assert_array_equal(mine, expected)


@pytest.mark.parametrize(("activation", "dtype"), [("swiglu", "bf16"), ("geglu", "f32"), ("clamped_swiglu", "f16")])
def test_it_is_the_activation_then_quantize(everywhere, activation, dtype):
    """The emulator's exp is not MLX's, and the gradient's terms come in another order, so a rare code may differ."""
    values = np.random.default_rng(0).normal(0, 1.5, (3, 3 * 15 * 96 + 1))
    values[:, 1:4] = 2.0, -2.0, 2.0
    gate, up, cotangent = (rounded(each, DTYPES[dtype])[1:].reshape(3, 15, 96) for each in values)
    ours = [
        backend_cuda.gated_mxfp8(gate, up, activation, limit=2),
        *backend_cuda.gated_mxfp8_vjp(gate, up, cotangent, activation, limit=2),
    ]
    aligned = [rounded(each[1:].reshape(gate.shape), gate.dtype) for each in values]
    plain = [*reference(activation, 2, *aligned[:2]), *reference(activation, 2, *aligned)]
    for i, (mine, result) in enumerate(zip(ours, plain, strict=True)):
        emulated = everywhere.startswith("emulated")
        theirs = mxfp8(exact(result)) if emulated else as_bytes(*mx.quantize(result, mode="mxfp8"))
        (codes, scales), allowed = as_bytes(*mine), 1e-3 if emulated or i else 0
        assert np.mean(E4M3[codes] != E4M3[theirs[0]]) <= allowed
        np.testing.assert_array_equal(scales, theirs[1])


def test_the_activations_are_mlx_lms(cpu, uncompiled):
    clamped = tiny_models.build("gpt_oss", quantized=False).layers[0].mlp.experts.activation
    gate, up = (5 * normal((4, 32), mx.float32, seed) for seed in (1, 2))
    theirs = [nn.silu(gate) * up, nn.gelu_approx(gate) * up, clamped(up, gate)]
    for activation, expected in zip(ACTIVATIONS, theirs, strict=True):
        assert_accurate(reference(activation, 7.0, gate, up)[0], exact(expected))


def test_odd_inputs(backend):
    x = normal((2, 64))
    assert [each.shape for each in backend_cuda.gated_mxfp8(x[:0], x[:0])] == [(0, 16), (0, 2)]
    assert [each.shape for each in backend_cuda.gated_mxfp8(x[0], x[1])] == [(16,), (2,)]
    for arguments in ((x, x, "relu"), (x, x[:1]), (x[:, :40], x[:, :40]), (x.astype(mx.int32),) * 2):
        with pytest.raises(ValueError, match=r"^\[gated_mxfp8\]"):
            backend_cuda.gated_mxfp8(*arguments)
