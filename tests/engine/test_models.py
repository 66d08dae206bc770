"""Whole models, compiled against op by op."""

import copy
import os

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from oracle import exact
from real_weights import INSTRUCT, folder_of

DECLINED = {"deepseek_v41"}  # It has a cache of its own.
PROMPTS_DECLINED = DECLINED | {
    *("bailing_hybrid", "bailing_moe_linear", "jamba", "mamba", "recurrent_gemma"),  # They loop over tokens in Python.
    "dbrx",  # So does this, and reads their routes.
    "longcat_flash_ngram",  # It uses a length in Python.
    "plamo3",  # Its first call changes Python state.
}


@pytest.mark.parametrize("name", tiny_models.ARCHITECTURES)
def test_every_architecture_past_a_window_and_a_growth(cpu, twins, name):
    model = tiny_models.build(name)
    pair = twins(model, cache=make_prompt_cache(model))
    prompts = pair.prompts(4)
    if name in DECLINED:
        assert pair.decode(4) == 0
        assert len(pair.reasons()) == 1
    else:
        assert pair.decode(14) == 14
        assert not pair.reasons()
    prompts += pair.prompts(17)
    assert (prompts < 2) == bool(pair.reasons("prompt")) == (name in PROMPTS_DECLINED)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_next", "deepseek_v3", "falcon_h1"])
def test_padded_batches(cpu, twins, name):
    pair = twins(name, [5, 2, 3])
    assert pair.decode(14) == 14


@pytest.mark.parametrize("batch", [*range(1, 10), 16, 17, 33, 64, 65])
def test_batch_sizes(cpu, twins, batch):
    pair = twins(tiny_models.build("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=8), ([2, 3] * 33)[:batch])
    assert pair.decode(4) == (4 if batch <= 64 else 0)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "mamba2"])
def test_one_program_serves_a_batch_as_it_shrinks(backend, twins, name):
    pair = twins(name, [5, 2, 3, 2, 4, 3, 5, 2], tolerance=1e-3)
    assert pair.decode(3) == 3
    for pair.batch in (7, 6, 5):
        pair.both(lambda layer: layer.filter(mx.arange(1, pair.batch + 1)))
        assert pair.decode(2) == 2
    assert pair.counted("traces") == 1


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma2"])
def test_several_tokens_past_a_growth_and_trims(backend, twins, name):
    pair = twins(name, tolerance=1e-3)
    for rejected in (0, 2, 3, 1, 0, 0, 1, 0):
        pair.decode(1, 4)
        pair.both(lambda layer: layer.trim(rejected))  # noqa: B023
    assert pair.counted("replays") == 6
    assert pair.decode(6) == 6


def test_several_tokens_until_a_window_is_full(cpu, twins):
    pair = twins(tiny_models.build("gpt_oss", sliding_window=16), 2)
    assert pair.decode(9, 2) == 5
    assert pair.counted("replays", "prompt") == 4
    assert pair.decode(3) == 3


@pytest.mark.parametrize(("name", "lengths"), [("gpt_oss", 5), ("qwen3_5_moe", 5), ("deepseek_v3", [5, 2])])
def test_each_backend(backend, twins, name, lengths):
    pair = twins(name, lengths, tolerance=1e-3)
    assert pair.decode(6) == 6
    fork = pair.fork()
    assert pair.decode(2) == fork.decode(3) - 1 == 2


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_bfloat16_is_no_further_from_float32(cpu, twins, name):
    pair = twins(tiny_models.build(name, mx.bfloat16, num_experts=0))
    wide = copy.deepcopy(pair.model)
    wide.set_dtype(mx.float32)
    cache, errors = tiny_models.prefilled(wide), []
    for seed in range(10):
        tokens = tiny_models.tokens(1, 1, seed)
        got = pair.model(tokens, cache=pair.cache)
        with pair.op_by_op():
            plain, truth = pair.model(tokens, cache=pair.plain), exact(wide(tokens, cache=cache))
        assert got.dtype == plain.dtype
        errors.append([np.square(exact(each) - truth).sum() for each in (got, plain)])
    fused, unfused = np.sqrt(np.sum(errors, axis=0))
    assert pair.counted("replays") == 10
    assert fused <= 1.1 * unfused


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_adapters_on_every_projection(cpu, twins, name):
    pair = twins(name)
    assert pair.decode(3) == 3
    linear_to_lora_layers(pair.model, tiny_models.LAYERS, {"rank": 16, "scale": 2.0, "dropout": 0.0})
    for _, module in pair.model.named_modules():
        if "lora_b" in module:
            module.lora_b = 0.02 * mx.random.normal(module.lora_b.shape, key=mx.random.key(0))
    assert pair.decode(7) == 5


@pytest.mark.parametrize(("mode", "group_size", "bits"), [("mxfp4", 32, 4), ("affine", 32, 3), (None, 0, 0)])
def test_other_formats(cpu, twins, mode, group_size, bits):
    model = tiny_models.build("gpt_oss", quantized=False)
    if mode:
        nn.quantize(model, group_size, bits, mode=mode)
    assert twins(model, tolerance=2e-2 if mode == "mxfp4" else 2e-4).decode(4) == 4


LARGE = pytest.mark.skipif(not os.environ.get("CI"), reason="downloads 2.5 GB, so runs only if CI is set")


@pytest.mark.parametrize(
    "repository",
    [INSTRUCT, pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=LARGE)],
)
def test_real_weights(cpu, twins, repository):
    model, tokenizer = mlx_lm.load(str(folder_of(repository)), lazy=True)
    model.set_dtype(mx.float32)
    nn.quantize(model, 64, 8)
    prompt = tokenizer.encode("The capital of France is")
    pair = twins(model, cache=make_prompt_cache(model))
    for token in prompt:
        got = exact(model(mx.array([[token]]), cache=pair.cache))
        with pair.op_by_op():
            expected = exact(model(mx.array([[token]]), cache=pair.plain))
        assert np.linalg.norm(got - expected) <= 1e-3 * np.linalg.norm(expected)
    assert pair.counted("replays") == len(prompt) - 1
    assert pair.counted("replays", "prompt") == 1
    whole = exact(model(mx.array([prompt]), cache=make_prompt_cache(model))[:, -1:])
    assert np.linalg.norm(whole - expected) <= 1e-3 * np.linalg.norm(expected)
    assert tokenizer.decode([int(got.argmax())]).startswith(" Par")
