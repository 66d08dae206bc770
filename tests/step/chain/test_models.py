"""Whole decode steps, as one generated kernel."""

from unittest import mock

import mlx.core as mx
import pytest
import tiny_models
from chain_check import assert_matches
from mlx_lm.tuner.utils import linear_to_lora_layers
from oracle import normal

from backend_cuda.runtime import device
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step import chain

pytestmark = pytest.mark.usefixtures("uncompiled")


def step(model, lengths=5):
    with mx.stream(mx.cpu), mock.patch.object(device, "target", return_value=None):  # The emulator would be slow.
        cache = tiny_models.prefilled(model, lengths)
    return tiny_models.traced_step(model, cache, tiny_models.tokens(1 if isinstance(lengths, int) else len(lengths), 1))


@pytest.mark.parametrize(
    ("name", "dtype", "lengths"),
    [
        ("llama", mx.bfloat16, 300),
        ("qwen3_moe", mx.float32, 5),
        ("qwen3_5_moe", mx.float32, [3, 6]),
        ("gpt_oss", mx.float32, 11),
        ("deepseek_v3", mx.float32, 5),
        ("gemma2", mx.float32, 5),
        ("gemma3_text", mx.float16, [2, 7, 3] * 3),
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
    source = assert_matches(outputs, arrays, integers, 3e-2 if dtype == mx.bfloat16 else 5e-3).program.source
    assert ("accumulate_on_tensor_cores<" in source) == (dtype == mx.float16 or not kernels.endswith("75"))


def test_lora_and_unquantized_layers(kernels):
    model = tiny_models.build("llama", quantized=False, vocab_size=1031)
    linear_to_lora_layers(model, 2, {"rank": 16, "scale": 2.0, "dropout": 0.0})
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = normal(module.lora_b.shape, mx.float32) / 8
    mx.eval(model.eval().parameters())
    assert_matches(*step(model))


def test_more_layers_and_a_longer_cache_need_no_more_code(cpu):
    def bodies(layers, length):
        outputs, *_ = step(tiny_models.build("qwen3_moe", num_hidden_layers=layers), length)
        return chain.program.Program(outputs, Gpu(90, 132, 227 * 1024)).source.partition("extern")[0]

    assert bodies(3, 5) == bodies(6, 5) == bodies(3, 1030)
