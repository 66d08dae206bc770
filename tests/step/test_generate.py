"""mlx-lm's own entry points give the same tokens compiled and op by op."""

import mlx.core as mx
import mlx_lm
import pytest
import tiny_models
from mlx_lm.generate import batch_generate, generate_step, speculative_generate_step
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


def test_a_later_request_is_compiled_from_its_first_step(cpu):
    model = tiny_models.build("llama")
    list(generate_step(mx.array(PROMPTS[0]), model, max_tokens=30))
    backend_cuda.reset_stats()
    list(generate_step(mx.array(PROMPTS[2]), model, max_tokens=5, kv_bits=8, quantized_kv_start=100))
    assert backend_cuda.stats()["step"] == {"replays": 6}


def test_generate_from_a_checkpoint(cpu, twins, checkpoint):
    model, tokenizer = mlx_lm.load(str(checkpoint))
    agree(twins, lambda: mlx_lm.generate(model, tokenizer, "Hello", max_tokens=10), 8)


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
