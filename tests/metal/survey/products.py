"""mlx-vlm's matrix products, against float64."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
from metal.harness import assert_close, randoms
from metal.survey.packages import agree, case, mac
from mlx import nn
from oracle import exact, normal, weights

BF16 = 1e-2


def quantized(shape, format="4bit-g64", seed=0, kind=None):
    """Return a layer and its dense matrices."""
    w = weights(shape, format, seed=seed)
    kind = kind or (nn.QuantizedLinear if len(shape) == 2 else mac("switch_layers").QuantizedSwitchLinear)
    layer = kind(*shape[::-1], bias=False, **w.keywords)
    layer.update(dict(zip(("weight", "scales", "biases"), w.packed, strict=False)))
    layer.eval()
    return layer, w.matrices()


def dense(shape, seed=5):
    layer = nn.Linear(*shape[::-1], bias=False)
    layer.weight = normal(shape, seed=seed)
    layer.eval()
    return layer, exact(layer.weight).T


def routed(x, matrices, experts):
    return (exact(x)[..., None, :] @ matrices[np.array(experts)])[..., 0, :]


@case(
    ("exact_speculative_verify", "exact_speculative_verify_weight"),
    ("wide_linear", "native_wide_linear"),
    ("nemotron_labs_diffusion.language", "_small_row_gemv_weight", 8),
)
def dense_rows(module, launcher, *more):
    (layer, w), x = dense((64, 256)), normal((1, 3, 256))
    assert_close(getattr(mac(module), launcher)(layer.weight, x, *more), exact(x) @ w, BF16)


@case()
def dense_block():
    (layer, w), x = dense((64, 256)), normal((1, 3, 256))
    assert_close(mac("linear").native_block_linear(layer, x), exact(x) @ w, BF16)


@case()
def dense_experts():
    (w, x), experts = randoms((3, 16, 128), (1, 2, 128)), mx.array([[[0, 2], [1, 0]]])
    got = mac("exact_speculative_verify").exact_speculative_verify_switch_weight(w, x, experts)
    assert_close(got, routed(x[:, :, None], exact(w).swapaxes(1, 2), experts), BF16)


@case()
def dense_swiglu():
    (gate, g), (up, u), x = dense((16, 128)), dense((16, 128), 6), normal((1, 3, 128))
    g, u = exact(x) @ g, exact(x) @ u
    got = mac("nemotron_labs_diffusion.language")._small_row_swiglu(gate, up, x, 8)
    assert_close(got, g / (1 + np.exp(-g)) * u, BF16)


@case()
def steel_gemm():
    (layer, w), x = dense((64, 48)), normal((1, 32, 48))
    assert_close(mac("nemotron_labs_diffusion.language")._bm32_linear(layer, x), exact(x) @ w, BF16)


@case()
def logits():
    x, w = randoms((3, 128), (16, 128))
    (got,) = mac("mistral5.output")._project(
        inputs=[x, w],
        template=[("D", 128), ("T", 3), ("V", 16)],
        grid=(32, 16, 1),
        threadgroup=(32, 8, 1),
        output_shapes=[(3, 16)],
        output_dtypes=[mx.float32],
    )
    assert_close(got, exact(x) @ exact(w).T)


@case(
    ("glm_moe_dsa.speculative_verifier", "_quantized_head_logits", 1, 3),
    ("quantized", "native_affine_batch_linear", 2, 3),
    *(("quantized_verifier", "optimized_affine_linear", 1, tokens) for tokens in (3, 6, 9)),
)
def affine_rows(module, launcher, batch, tokens):
    (layer, w), x = quantized((16, 512)), normal((batch, tokens, 512))
    assert_close(getattr(mac(module), launcher)(layer, x), exact(x) @ w, BF16)


@case((3, "5bit-g64"), (6, "4bit-g64"))
def affine_rows_of_two_layers(tokens, format):
    (first, a), (second, b) = quantized((16, 512), format), quantized((8, 512), format, 1)
    x = normal((1, tokens, 512))
    got = mac("quantized_verifier").optimized_affine_linears([first, second], x)
    assert_close(got, [exact(x) @ a, exact(x) @ b], BF16)


@case(*((tokens, masked, "4bit-g64") for tokens in (3, 6, 9) for masked in (False, True)), (3, False, "nvfp4"))
def argmax(tokens, masked, format):
    (layer, w), x, module = quantized((32, 512), format), normal((1, tokens, 512)), mac("quantized_verifier")
    launcher = module.optimized_nvfp4_argmax if format == "nvfp4" else module.optimized_affine_argmax
    scores = np.where(masked & (np.arange(32) % 2 == 1), -np.inf, exact(x) @ w)
    chosen = np.array(launcher(layer, x, mx.full((tokens, 1), 0x55555555, mx.int32) if masked else None))
    np.testing.assert_allclose(np.take_along_axis(scores, chosen[..., None], -1)[..., 0], scores.max(-1), BF16)


@case()
def nvfp4_block():
    (inner, w), x = quantized((16, 512), "nvfp4"), normal((1, 3, 512))
    layer = mac("mlx_vlm.quantization.nvfp4").ScaledQuantizedLinear(inner, mx.array(2.0), "weight_global_scale")
    layer.eval()
    assert_close(mac("linear").native_block_linear(layer, x), exact(x) @ w / 2, BF16)


@case(*((f"{kind}masked_qmv", "nvfp4") for kind in ("", "paired_", "grouped_")), ("paired_masked_mxfp8_qmv", "mxfp8"))
def masked_experts(launcher, format):
    (layer, w), x, experts = quantized((3, 16, 512), format), normal((6, 512)), np.array([-1, 0, 1, 1, 1, 2], np.int32)
    got = getattr(mac("masked_quantized"), launcher)(x, layer, mx.array(experts))
    assert_close(got, routed(x, w, experts) * (experts >= 0)[:, None], BF16)


@case()
def grouped_experts():
    (layer, w), x = quantized((3, 16, 512), "mxfp8"), normal((4, 512))
    experts, rows = mx.array([0, 2, 2, 2]), mx.arange(4)
    assert_close(mac("inkling2.grouped_experts")._project(x, layer, experts, rows, rows), routed(x, w, experts), BF16)


@case()
def mxfp4_experts():
    layer, w = quantized((2, 32, 1024), "mxfp4", kind=mac("mistral5.mxfp4").ExpertLinear)
    x, experts = normal((11, 1, 1024)), mx.array([0] * 9 + [1] * 2, mx.uint32)
    assert_close(layer(x, experts, sorted_indices=True), exact(x) @ w[np.array(experts)], BF16)


@case()
def experts_gate_and_up():
    (up, u), (gate, g) = quantized((3, 16, 512), "5bit-g64"), quantized((3, 16, 512), "5bit-g64", 1)
    x, experts = normal((1, 2, 512)), mx.array([[[0, 2], [1, 0]]])
    got = mac("fast_ops").exact_affine_switch_gate_up(SimpleNamespace(up_proj=up, gate_proj=gate), x, experts)
    assert_close(got, [routed(x[:, :, None], each, experts) for each in (u, g)], BF16)


def expanded(x, residual, post, comb):
    return exact(post)[..., None] * x[:, :, None] + exact(comb).swapaxes(-1, -2) @ exact(residual)


@case(("down", "4bit-g64"), ("fused", "3bit-g64"), ("fused", "mxfp4"), ("epilogue", "4bit-g64"))
def experts_down(kind, format):
    (layer, w), experts = quantized((3, 16, 512), format), mx.array([[[0, 2], [1, 0]]])
    x, shared, residual = randoms((1, 2, 2, 512), (1, 2, 16), (1, 2, 4, 16))
    shares, post, comb = randoms((1, 2, 2), (1, 2, 4), (1, 2, 4, 4), dtype=mx.float32)
    products = routed(x, w, experts)
    total = (products * exact(shares)[..., None]).sum(2) + exact(shared)
    if kind == "down":
        return assert_close(mac("fast_ops").exact_affine_moe_down(layer, x, experts, shares, shared), total, BF16)
    given = mx.array(products.astype(np.float32)).astype(x.dtype) if kind == "epilogue" else None
    launcher = mac("quantized_verifier").exact_quantized_moe_hc_expand
    got = launcher(layer, x, experts, shares, shared, residual, post, comb, routed=given)
    assert_close(got, expanded(total, residual, post, comb), BF16)


@case()
def inkling_down():
    (layer, w), (x, shares) = quantized((3, 4, 2048)), randoms((2, 2, 2048), (2, 2))
    experts = mx.array([[0, 2], [1, 0]], mx.uint32)
    (got,) = mac("inkling.language")._down_combine_kernel(
        inputs=[x, layer.weight, layer.scales, layer.biases, experts, shares],
        template=[("T", x.dtype), ("OUT", 4), ("IN", 2048), ("GROUPS", 32), ("K", 2)],
        grid=(256, 4, 2),
        threadgroup=(256, 1, 1),
        output_shapes=[(2, 4)],
        output_dtypes=[x.dtype],
    )
    assert_close(got, (routed(x, w, experts) * exact(shares)[..., None]).sum(1), BF16)


@case((2,), (17,))
def one_bit(rows):
    w = mx.array(np.random.default_rng(0).integers(0, 2**32, (20, 16), np.uint32))
    x, scales, biases = randoms((rows, 512), (20, 8), (20, 8), dtype=mx.float32)
    agree("mlx_vlm.quantization.one_bit", lambda m: m.one_bit_quantized_matmul(x, w, scales, biases, group_size=64))


@case()
def bitnet():
    def run(module):
        layer = module.BitLinear(128, 12, False)
        layer.weight = mx.array(np.random.default_rng(0).integers(0, 256, (3, 128), np.uint8))
        return layer(normal((2, 128), mx.float32))

    agree("bitnet.bitlinear", run, 1e-4)
