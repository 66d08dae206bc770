"""Whole decode steps, as one generated kernel."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from megakernel_check import assert_matches
from mlx.utils import tree_map
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.tuner.utils import linear_to_lora_layers
from oracle import exact, normal, weights

from backend_cuda.compiler import megakernel
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.runtime import device
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning

pytestmark = pytest.mark.usefixtures("uncompiled")


def step(model, lengths=5, tokens=1, kv_bits=None):
    with mx.stream(mx.cpu), mock.patch.object(device, "target", return_value=None):  # The emulator would be slow.
        cache = tiny_models.prefilled(model, lengths)
        cache = [each.to_quantized(32, kv_bits) for each in cache] if kv_bits else cache
    return tiny_models.traced_step(model, cache, tiny_models.tokens(np.size(lengths), tokens))


def ops_of(runner):
    return {phase.root.op for phase in runner.assembly.schedule.phases}


@pytest.mark.parametrize(
    ("name", "dtype", "lengths"),
    [
        ("llama", mx.bfloat16, 300),
        ("qwen3_moe", mx.float32, 5),
        ("qwen3_5_moe", mx.float32, [3, 6]),
        ("gpt_oss", mx.float32, 11),
        ("deepseek_v3", mx.float32, 5),
        ("gemma2", mx.float32, 5),
        ("mamba2", mx.float32, [3, 4, 2]),
        ("rwkv7", mx.float32, 5),
        ("gemma3_text", mx.float16, [2, 7, 3] * 2),
    ],
)
def test_model(kernels, name, dtype, lengths):
    tolerance = {mx.float32: 2e-4, mx.float16: 5e-3, mx.bfloat16: 3e-2}[dtype]
    assert_matches(*step(tiny_models.build(name, dtype), lengths), tolerance)


@pytest.mark.parametrize(
    ("name", "dtype", "lengths", "sizes"),
    [
        ("llama", mx.bfloat16, 500, {"head_dim": 256, "num_attention_heads": 10}),
        ("gpt_oss", mx.float16, [2, 7], {"head_dim": 64}),
    ],
)
def test_attention_on_tensor_cores(kernels, name, dtype, lengths, sizes):
    outputs, arrays, integers = step(tiny_models.build(name, dtype, **sizes), lengths)
    if name == "gpt_oss":  # A sequence's padding may hold anything.
        for buffer in arrays[:4]:
            buffer[0, :, 0] = mx.nan if buffer.shape[2] > 11 else buffer[0, :, 0]
    source = assert_matches(outputs, arrays, integers, 3e-2 if dtype == mx.bfloat16 else 5e-3).assembly.source
    assert ("accumulate_on_tensor_cores<" in source) == (dtype == mx.float16 or not kernels.endswith("75"))


@pytest.mark.parametrize(("dtype", "kv_bits"), [(mx.float16, None), (mx.float32, None), (mx.float32, 4)])
def test_several_tokens(kernels, dtype, kv_bits):
    model = tiny_models.build("llama", dtype, head_dim=64, num_hidden_layers=1)
    assert_matches(*step(model, 7, 3, kv_bits), 5e-3 if dtype == mx.float16 else 2e-4)


def test_a_quantized_cache(kernels):
    assert_matches(*step(tiny_models.build("qwen3", head_dim=64, num_hidden_layers=1), 150, kv_bits=8), 2e-4)


@pytest.mark.parametrize(("dtype", "batch"), [(mx.bfloat16, 20), (mx.float32, 7)])
def test_experts_are_read_once_for_a_batch(kernels, monkeypatch, dtype, batch):
    monkeypatch.setattr(tuning, "LARGE_EXPERT", 1)
    layer = tiny_models.build("gpt_oss", dtype, num_local_experts=12, intermediate_size=320).layers[0].mlp.experts
    routes = np.random.default_rng(0).integers(0, 6, (batch, 1, 3), np.uint32)
    routes[:, :, 0] = 2  # More tokens than one group holds.
    inputs = [normal((batch, 1, 128), dtype), mx.array(routes)]
    outputs = trace(lambda arrays, _: [layer(*arrays)], inputs)
    assert "groups" in ops_of(assert_matches(outputs, inputs, tolerance=2e-4 if dtype == mx.float32 else 2e-2))


def test_unquantized_layers_on_tensor_cores(kernels):
    model = tiny_models.build("llama", mx.bfloat16, False, num_hidden_layers=1, intermediate_size=160, vocab_size=131)
    assert ("gemv" in ops_of(assert_matches(*step(model, [2] * 9), 3e-2))) != kernels.endswith("75")


def test_unquantized_experts_on_tensor_cores(kernels):
    layer = SwitchGLU(160, 192, 8).eval()
    layer.update(tree_map(lambda x: normal(x.shape, mx.float16) / 12, layer.parameters()))
    mx.eval(layer.parameters())
    inputs = [normal((2, 1, 160), mx.float16), mx.array([[[7, 0, 3]], [[3, 1, 2]]], mx.uint32)]
    runner = assert_matches(trace(lambda arrays, _: [layer(*arrays)], inputs), inputs, tolerance=5e-3)
    assert ops_of(runner) == {"gemv"}


@pytest.mark.parametrize(("dtype", "rows"), [(mx.float16, 67), (mx.float32, 17)])
def test_more_rows_than_a_product_has_columns(kernels, dtype, rows):
    w, x = weights((96, 128), "4bit-g64", dtype), normal((rows, 128), dtype)
    outputs = trace(lambda arrays, _: [mx.quantized_matmul(arrays[0], *w.packed, **w.keywords)], [x])
    assert "gemv" in ops_of(assert_matches(outputs, [x], tolerance=2e-3))


@pytest.mark.parametrize(("rows", "width"), [(1, 14336), (21, 256)])
def test_a_float32_product_keeps_its_precision(kernels, rows, width):
    w, x = weights((32, width), "4bit-g64", mx.float32), normal((rows, width), mx.float32)
    outputs = trace(lambda arrays, _: [mx.quantized_matmul(arrays[0], *w.packed, **w.keywords)], [x])
    got, wanted = exact(megakernel.build(outputs, device.target())([x], [])[0]), exact(x) @ w.dense.T
    assert np.linalg.norm(got - wanted) < 1e-6 * np.linalg.norm(wanted)


def test_lora_and_unquantized_layers(kernels):
    model = tiny_models.build("llama", quantized=False, vocab_size=1031)
    linear_to_lora_layers(model, 2, {"rank": 16, "scale": 2.0, "dropout": 0.0})
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = normal(module.lora_b.shape, mx.float32) / 8
    mx.eval(model.eval().parameters())
    assert_matches(*step(model))


def test_short_products_do_not_unroll_into_each_other(cpu, monkeypatch):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    outputs, *_ = step(tiny_models.build("qwen3_moe", quantized=False, **sizes))
    assert len(megakernel.assembly.Assembly(outputs, Gpu(90, 132, 227 * 1024)).source) < tuning.MAX_SOURCE
    monkeypatch.setattr(tuning, "MAX_SOURCE", 1000)
    with pytest.raises(Unsupported, match="minutes to compile"):
        megakernel.assembly.Assembly(outputs, Gpu(90, 132, 227 * 1024))


def test_more_layers_and_a_longer_cache_need_no_more_code(cpu):
    def bodies(layers, length):
        outputs, *_ = step(tiny_models.build("qwen3_moe", num_hidden_layers=layers), length)
        return megakernel.assembly.Assembly(outputs, Gpu(90, 132, 227 * 1024)).source.partition("extern")[0]

    assert bodies(3, 5) == bodies(6, 5) == bodies(3, 1030)
