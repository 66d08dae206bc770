"""Compiled prompts, against the same model op by op."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from oracle import exact

import backend_cuda
from backend_cuda.runtime.tracing import is_computed

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def fresh(twins):
    """Twins on empty caches."""

    def make(model, **options):
        model = tiny_models.build(model) if isinstance(model, str) else model
        return twins(model, cache=make_prompt_cache(model), **options)

    return make


class Hooked(nn.Module):
    """A layer whose output goes through a user's function."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def __call__(self, x):
        return self.function(self.layer(x))


def hooked(fresh, function):
    pair = fresh("llama")
    pair.model.layers[0].mlp = Hooked(pair.model.layers[0].mlp, function)
    return pair


@pytest.mark.parametrize(("name", "traces"), [("llama", 1), ("gpt_oss", 1), ("glm4_moe_lite", 1), ("qwen3_5_moe", 2)])
def test_one_trace_serves_every_length_and_context(fresh, name, traces):
    """A recurrent model takes another branch when it has no state yet."""
    pair = fresh(name)
    assert pair.prompts(5, 17, 64, 33) == 4
    assert pair.decode(3) == 3
    assert pair.prompts(20, 100) == 2
    assert fresh(pair.model).prompts(1, 18) == 2
    assert pair.counted("traces", "prompt") == traces


def test_a_growing_context_is_traced_once(fresh):
    pair = fresh("llama")
    pair.prompts(3)
    assert pair.decode(70) == 70
    assert pair.counted("traces") == 1


def test_a_prompt_gives_the_same_bits_on_its_first_run(fresh):
    model, tokens = tiny_models.build("qwen3_moe", mx.bfloat16), tiny_models.tokens(1, 21)
    first, second = (exact(model(tokens, cache=make_prompt_cache(model))) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_input_embeddings(fresh):
    pair = fresh("llama")
    for length in (6, 19):
        tokens = tiny_models.tokens(1, length)
        embeddings = 2 * pair.model.model.embed_tokens(tokens)
        got = exact(pair.model(tokens, cache=pair.cache, input_embeddings=embeddings))
        with pair.op_by_op():
            expected = exact(pair.model(tokens, cache=pair.plain, input_embeddings=embeddings))
        np.testing.assert_allclose(got, expected, atol=1e-4)
    assert pair.counted("replays", "prompt") == 2


def test_a_branch_on_the_length_gets_a_program_for_each_side(fresh):
    pair = hooked(fresh, lambda x: 3 * x if x.shape[1] > 30 else x)
    assert pair.prompts(40, 31, 30, 20, 100, 17) == 6
    assert pair.counted("traces", "prompt") == 2


def test_a_branch_on_one_length(fresh):
    pair = hooked(fresh, lambda x: 3 * x if x.size == 20 * 128 else x)
    assert pair.prompts(19, 20, 21, 20, 18, 22) == 6
    assert pair.counted("traces", "prompt") == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[1],
        lambda x: x * (x.shape[1] % 2),
        lambda x: 3 * x if int(x.shape[1]) < 18 else x,
        lambda x: 3 * x if len(x[0]) < 18 else x,
        lambda x: x * {20: 2.0}.get(x.shape[1], 1.0),
        lambda x: x - x.mean(1, keepdims=True),
        lambda x: mx.concatenate([x[:, i : i + 1] for i in range(x.shape[1])], 1),
        lambda x: x + x[:, ::2][:, -1:],
        lambda x: x[:, ::-1],
        lambda x: x + x[:, -19:][:, :1],
        lambda x: x + x[0][-1],
        lambda x: mx.roll(x, 1, 1),
        lambda x: mx.cumsum(x, 1),
        lambda x: mx.softmax(x, 1),
        lambda x: x.astype(mx.bfloat16) * x.shape[1] + x,
        lambda x: x * mx.array([x.shape[1]]),
        lambda x: x * mx.linspace(0, 1, x.shape[1])[:, None],
        lambda x: x * mx.arange(0, x.shape[1], 2).max(),
        lambda x: x + mx.arange(x.shape[1])[:, None] / 9,
        lambda x: x + mx.pad(x, [(0, 0), (70, 0), (0, 0)])[:, :-70],
    ],
)
def test_any_use_of_the_token_axis_is_right_at_every_length(fresh, function):
    pair = hooked(fresh, function)
    compiled = pair.prompts(20, 25, 17)
    assert compiled == 3 or pair.reasons("prompt")


def test_a_slice_that_a_short_prompt_lacks(fresh):
    pair = hooked(fresh, lambda x: x + x[:, -19:][:, :1])
    assert pair.prompts(25, 19) == 2
    assert pair.prompts(18) == 0


def test_a_side_effect_happens_once_for_each_prompt(fresh):
    seen = []
    pair = hooked(fresh, lambda x: seen.append(x.shape[1]) or x)
    for length in (20, 30, 40):
        pair.model(tiny_models.tokens(1, length), cache=pair.cache)
    assert seen == [20, 30, 40]
    assert pair.reasons("prompt") == ["declined: the step changes Python state"]


def test_a_change_to_the_model_is_seen(fresh):
    pair = fresh("llama")
    pair.prompts(20)
    pair.model.model.norm.weight *= 2
    assert fresh(pair.model).prompts(21) == 1
    assert pair.counted("traces", "prompt") == 2


def test_each_call_that_runs_op_by_op_says_why(fresh):
    model = tiny_models.build("llama")
    mx.grad(lambda x: model(tiny_models.tokens(1, 5)).sum() * x)(mx.array(1.0))
    model(tiny_models.tokens(2, 5), cache=make_prompt_cache(model))
    model(tiny_models.tokens(2, 1), cache=make_prompt_cache(model))
    counters = backend_cuda.stats()
    assert counters["prompt"] == {
        "declined: a call inside mx.compile, mx.grad or another transformation": 1,
        "declined: a prompt of several sequences": 1,
    }
    assert counters["step"] == {"declined: an empty cache": 1}


@pytest.mark.parametrize("length", [1, 2, 40])
def test_generation_never_runs_op_by_op(uncompiled, length):
    list(generate_step(tiny_models.tokens(1, length)[0], tiny_models.build("gpt_oss"), max_tokens=3))
    counters = backend_cuda.stats()
    assert {*counters["prompt"], *counters["step"]} == {"traces", "replays"}


@pytest.mark.parametrize("key", [np.s_[:, -1], np.s_[:, -1, :], np.s_[0, 69], np.s_[..., -1:, :], np.s_[0, -1, :5]])
def test_the_last_logits_are_read_alone(fresh, key):
    pair = fresh("gemma2")
    pair.prompts(3)
    logits = pair.model(tiny_models.tokens(1, 70), cache=pair.cache)
    last = exact(logits[key])
    assert not is_computed(logits)
    np.testing.assert_array_equal(last, exact(logits)[key])


def test_logits_that_were_changed_in_place_are_read_as_changed(fresh):
    pair = fresh("llama")
    logits = pair.model(tiny_models.tokens(1, 70), cache=pair.cache)
    before = exact(logits[:, -1])
    logits += 1
    np.testing.assert_array_equal(exact(logits[:, -1]), (before + 1).astype(np.float32))


def test_lazy_logits_outlast_later_writes_into_the_cache(fresh):
    pair = fresh("llama")
    pair.prompts(3)
    twin, tokens = copy.deepcopy(pair.cache), tiny_models.tokens(1, 20)
    lazy, expected = pair.model(tokens, cache=pair.cache), exact(pair.model(tokens, cache=twin))
    for layer in pair.cache:
        layer.trim(20)
    pair.model(tiny_models.tokens(1, 20, seed=9), cache=pair.cache)
    np.testing.assert_array_equal(exact(lazy), expected)
