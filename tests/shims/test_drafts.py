"""Speculative decoding gives plain decoding's tokens and caches, in a full sliding window too."""

from functools import cache
from importlib import import_module
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import RotatingKVCache, can_trim_prompt_cache, make_prompt_cache
from oracle import exact

pytestmark = pytest.mark.usefixtures("uncompiled")
generate = import_module("mlx_lm.generate")
WINDOW = 8


@cache
def built(name, window=WINDOW, noise=0.0):
    """With noise, it makes a draft model that is right only some of the time."""
    model = tiny_models.build(name, quantized=False, sliding_window=window)
    norm = model.model.norm
    norm.weight = norm.weight + noise * mx.array(np.random.default_rng(0).normal(size=norm.weight.shape), mx.float32)
    mx.eval(norm.weight)
    return model


def plain(prompt, model, count, **options):
    return [token for token, _ in generate.generate_step(prompt, model, max_tokens=count, **options)]


def drafted(prompt, model, draft, count, **options):
    """Stop early, as a stop word does."""
    steps = generate.speculative_generate_step(prompt, model, draft, **{"num_draft_tokens": 3, **options})
    results = list(islice(steps, count))
    steps.close()
    return [token for token, _, _ in results], [from_draft for _, _, from_draft in results]


def assert_alike(model, caches, tokens):
    """The caches predict what new ones do after ``tokens``."""
    fresh, probe = make_prompt_cache(model), tiny_models.tokens(1, 2)
    model(mx.array([tokens]), cache=fresh)
    assert [(type(each), each.offset) for each in caches] == [(type(each), each.offset) for each in fresh]
    np.testing.assert_allclose(exact(model(probe, cache=caches)), exact(model(probe, cache=fresh)), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "length", "draft_window", "options"),
    [
        ("gpt_oss", 3, WINDOW, {}),
        ("gpt_oss", 21, 2, {"num_draft_tokens": 5}),
        ("gemma3_text", 21, WINDOW, {"prefill_step_size": 1, "max_tokens": 24}),
    ],
)
def test_tokens_and_both_caches(backend, name, length, draft_window, options):
    model, draft, prompt = built(name), built(name, draft_window, 0.5), tiny_models.tokens(1, length)[0]
    caches, layers = make_prompt_cache(model) + make_prompt_cache(draft), len(model.layers)
    tokens, from_draft = drafted(prompt, model, draft, 24, prompt_cache=caches, **options)
    assert tokens == plain(prompt, model, 24) and any(from_draft) and from_draft.count(False) > 6
    assert RotatingKVCache in map(type, caches) and not can_trim_prompt_cache(caches)
    assert_alike(model, caches[:layers], prompt.tolist() + tokens)
    assert_alike(draft, caches[layers:], prompt.tolist() + tokens)


def test_with_no_cache_given(backend):
    model, prompt = built("gemma3_text"), tiny_models.tokens(1, 5)[0]
    assert drafted(prompt, model, built("llama"), 12)[0] == plain(prompt, model, 12)


@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
def test_a_cache_serves_further_turns_wherever_one_stops(backend, name):
    model = built(name)
    caches, plain_caches = make_prompt_cache(model) + make_prompt_cache(model), make_prompt_cache(model)
    for count in range(1, 6):
        prompt = tiny_models.tokens(1, 1 + count % 3, seed=count)[0]
        tokens, from_draft = drafted(prompt, model, model, count, prompt_cache=caches)
        assert tokens == plain(prompt, model, count, prompt_cache=plain_caches)
        assert from_draft == [True, True, True, False, True][:count]


def test_caches_that_were_quantized_on_the_way_are_handed_back(cpu):
    model = built("llama")
    caches = make_prompt_cache(model) + make_prompt_cache(model)
    drafted(mx.arange(4), model, model, 8, prompt_cache=caches, kv_bits=8, kv_group_size=32, quantized_kv_start=5)
    assert {(each.bits, each.offset) for each in caches} == {(8, 12)}


def test_a_recurrent_model_is_still_refused(cpu):
    with pytest.raises(ValueError, match="requires a trimmable prompt cache"):
        drafted(mx.arange(4), tiny_models.build("qwen3_5"), built("llama"), 1)
