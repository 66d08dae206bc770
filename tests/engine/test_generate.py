"""mlx-lm's own entry points give the same tokens compiled and op by op."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from mlx_lm.generate import batch_generate, generate_step, speculative_generate_step
from mlx_lm.models.cache import trim_prompt_cache
from oracle import exact
from tiny_checkpoint import write_tiny_checkpoint

import backend_cuda

PROMPTS = [[3, 1, 4, 1, 5], [9, 2], [6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3], [8, 4, 6]]


@pytest.fixture
def checkpoint(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", bits=4)


def agree(twins, generate, replays):
    got = generate()
    with twins.op_by_op():
        assert got == generate()
    assert twins.counted("replays") >= replays


@pytest.mark.parametrize("options", [{}, {"max_kv_size": 10}])
def test_generate_step(cpu, twins, options):
    model = tiny_models.build("qwen3_moe")
    steps = lambda: generate_step(mx.array(PROMPTS[0]), model, max_tokens=20, **options)  # noqa: E731
    agree(twins, lambda: [token for token, _ in steps()], 16)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("way", ["plain", "batch", "draft", "trimmed"])
def test_a_first_run_gives_the_bits_of_a_later_one(backend, small, name, way):
    """In half precision, compiled steps and plain ops round differently."""
    if name == "qwen3_5" and way in ("draft", "trimmed"):
        pytest.skip("a recurrent cache cannot be trimmed")
    model, draft = tiny_models.build(name, mx.bfloat16, num_experts=0), tiny_models.build("llama", mx.bfloat16, seed=1)
    prompt, cache = mx.array(PROMPTS[0]), tiny_models.prefilled(model)

    def run():
        if way == "batch":
            batch = tiny_models.prefilled(model, [5, 2, 3])
            return [model(tiny_models.tokens(3, 1, seed), cache=batch) for seed in range(4)]
        if way == "trimmed":
            logits = [model(tiny_models.tokens(1, 2, seed), cache=cache) for seed in range(4)]
            trim_prompt_cache(cache, 8)
            return logits
        if way == "draft":
            return [each[1] for each in speculative_generate_step(prompt, model, draft, max_tokens=8)]
        return [logprobs for _, logprobs in generate_step(prompt, model, max_tokens=14)]

    first = list(map(exact, run()))
    list(generate_step(mx.array(PROMPTS[2]), model, max_tokens=3))
    np.testing.assert_array_equal(first, list(map(exact, run())))
    assert backend_cuda.stats()["step"]["replays"] > 4


def test_a_later_request_is_compiled_from_its_first_step(cpu):
    model = tiny_models.build("llama")
    list(generate_step(mx.array(PROMPTS[0]), model, max_tokens=30))
    backend_cuda.reset_stats()
    list(generate_step(mx.array(PROMPTS[2]), model, max_tokens=5, kv_bits=8, quantized_kv_start=100))
    assert backend_cuda.stats()["step"] == {"replays": 6}


def test_generate_from_a_checkpoint(cpu, twins, checkpoint):
    model, tokenizer = mlx_lm.load(str(checkpoint))
    agree(twins, lambda: mlx_lm.generate(model, tokenizer, "Hello", max_tokens=10), 8)


def test_a_draft_s_two_tokens_are_compiled_though_others_are_rejected(cpu, twins):
    pair = twins("llama")
    for _ in range(4):
        replays = pair.decode(1, 2)
        pair.decode(2)
        pair.both(lambda layer: layer.trim(2))
    assert replays == 1


def test_speculative_decoding(cpu, twins):
    model, draft = tiny_models.build("llama"), tiny_models.build("llama", num_hidden_layers=1)
    steps = lambda: speculative_generate_step(mx.array(PROMPTS[0]), model, draft, num_draft_tokens=3, max_tokens=12)  # noqa: E731
    agree(twins, lambda: [(token, drafted) for token, _, drafted in steps()], 10)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_batch_generate(cpu, twins, checkpoint, name):
    model, tokenizer = tiny_models.build(name), mlx_lm.load(str(checkpoint))[1]
    options = {"max_tokens": [6, 16, 11, 8], "completion_batch_size": 3, "prefill_batch_size": 1}
    agree(twins, lambda: batch_generate(model, tokenizer, PROMPTS, **options).texts, 5)
    agree(twins, lambda: batch_generate(model, tokenizer, PROMPTS, max_tokens=8).texts, 10)
