"""A prompt's launches, against the same model on the CPU in float32."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import QuantizedKVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from oracle import exact, normal
from twins import Twins

from backend_cuda.compiler.prompt.eager import Eager
from backend_cuda.compiler.prompt.launches import GemmLaunch
from backend_cuda.compiler.prompt.row_kernel import RowKernel
from backend_cuda.engine.modules import steps_of
from backend_cuda.ops.thin import ThinProducts

pytestmark = pytest.mark.usefixtures("uncompiled")

TOLERANCES = {mx.float32: 1e-4, mx.float16: 5e-3, mx.bfloat16: 4e-2}


def on_gpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def check(model, dtype, lengths, make_cache=make_prompt_cache, slack=1):
    """Rounding may send a few tokens to another expert, so most rows must be close, rather than all."""
    with mx.stream(mx.cpu):
        wide = copy.deepcopy(model)
        wide.set_dtype(mx.float32)
        mx.eval(wide.parameters())
    cache, wide_cache, errors = make_cache(model), make_cache(wide), []
    for length in lengths:
        tokens = tiny_models.tokens(1, length, length)
        got = exact(model(tokens, cache=cache))
        with tiny_models.on_the_cpu():
            expected = exact(wide(tokens, cache=wide_cache))
        errors += list(np.linalg.norm(got - expected, axis=-1)[0] / np.linalg.norm(expected, axis=-1)[0])
        assert np.median(errors[-length:]) < slack * TOLERANCES[dtype]
    assert np.quantile(errors, 0.8) < 2 * slack * TOLERANCES[dtype] and np.isfinite(errors).all()
    assert Twins.counted("replays", "prompt") == len(lengths)
    launches = [each for _, program in steps_of(model).programs.values() for each in program.runner.launches]
    assert all("follow_earlier_kernels();" in each.op.text for each in launches if isinstance(each.op, RowKernel))
    return launches


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gpt_oss", mx.float16),
        ("qwen3_5_moe", mx.float16),
        ("qwen3_moe", mx.float32),
        on_gpu_only("llama", mx.bfloat16),
        on_gpu_only("qwen3_moe", mx.float16),
        on_gpu_only("gemma3_text", mx.float16),
        on_gpu_only("gemma2", mx.float32),
        on_gpu_only("deepseek_v3", mx.float16),
        on_gpu_only("mamba2", mx.float32),
        on_gpu_only("lfm2", mx.float16),
        on_gpu_only("gpt2", mx.float16),
    ],
)
def test_a_first_prompt_and_follow_ups(main_kernels, name, dtype):
    lengths = (11, 3) if main_kernels == "emulated" else (11, 3, 70, 2, 300)
    check(tiny_models.build(name, dtype, head_dim=64), dtype, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_5"])
def test_the_path_of_older_gpus(kernels, name):
    """Each token takes every expert. In a recurrent model, one token on another route would spoil all after it."""
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4}
    check(tiny_models.build(name, mx.float16, head_dim=64, **experts), mx.float16, (11, 40))


@pytest.mark.gpu
def test_a_quantized_cache(main_kernels):
    model = tiny_models.build("llama", mx.float16, head_dim=64)
    # Rounding moves some keys and values across a step of their 8-bit codes.
    check(model, mx.float16, (20, 33), lambda model: [QuantizedKVCache(64, 8) for _ in model.layers], slack=2)


@pytest.mark.gpu
@pytest.mark.parametrize("quantized", [True, False])
def test_adapters_and_unquantized_layers(main_kernels, quantized):
    model = tiny_models.build("llama", mx.float16, quantized, head_dim=64)
    linear_to_lora_layers(model, 2, {"rank": 16, "scale": 2.0, "dropout": 0.0})
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = normal(module.lora_b.shape, mx.float32) / 64
    mx.eval(model.eval().parameters())
    check(model, mx.float16, (20, 33))


class Adapted(nn.Module):
    """LoRA as Edge0 applies it, in float16 whatever the model's type."""

    def __init__(self, base, seed):
        super().__init__()
        outputs, inputs = base.scales.shape[0], base.scales.shape[1] * base.group_size
        self.base = base
        self.down = normal((16, inputs), mx.float16, seed) / inputs**0.5
        self.up = normal((outputs, 16), mx.float16, seed) / 8

    def __call__(self, x):
        return self.base(x) + (2 * (x.astype(self.down.dtype) @ self.down.T @ self.up.T)).astype(x.dtype)


def test_a_layer_s_half_precision_adapters_share_their_launches(main_kernels):
    model = tiny_models.build("llama", mx.bfloat16, head_dim=64)
    for layer in model.layers:
        for seed, name in enumerate(("q_proj", "k_proj", "v_proj", "o_proj")):
            layer.self_attn[name] = Adapted(layer.self_attn[name], seed)
    mx.eval(model.parameters())
    ops = [each.op for each in check(model, mx.bfloat16, (35, 3))]
    assert [len(op.widths) for op in ops if isinstance(op, ThinProducts)] == [3, 3, 1, 1] * len(model.layers)


def test_a_layer_of_experts_is_eleven_launches(main_kernels):
    def launches(layers):
        model = tiny_models.build("gpt_oss", mx.float16, head_dim=64, num_hidden_layers=layers)
        model(tiny_models.tokens(1, 2), cache=make_prompt_cache(model))
        [(_, program)] = steps_of(model).programs.values()
        return [each.op for each in program.runner.launches]

    two, four = launches(2), launches(4)
    assert len(four) - len(two) == 2 * 11
    assert sum(isinstance(op, Eager) for op in four) == sum(isinstance(op, Eager) for op in two)
    assert sum(isinstance(op, GemmLaunch) and bool(op.gemm.epilogue) for op in four) == 4
