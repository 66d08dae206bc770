"""A compiled prompt leaves each kind of cache as its own methods would."""

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from mlx.utils import tree_map
from mlx_lm.models.cache import (
    BatchKVCache,
    BatchRotatingKVCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    load_prompt_cache,
    save_prompt_cache,
)
from oracle import exact

from backend_cuda.kv import positions

KINDS = {
    "plain": KVCache,
    "window": lambda: RotatingKVCache(24),
    "window that keeps": lambda: RotatingKVCache(24, keep=4),
    "quantized": lambda: QuantizedKVCache(32, 8),
    "batch of one": lambda: BatchKVCache([0]),
    "window for a batch of one": lambda: BatchRotatingKVCache(24, [0]),
}


def pair_on(twins, kind):
    model = tiny_models.build("llama", num_hidden_layers=1)
    return twins(model, cache=[KINDS[kind]()], tolerance=2e-2 if kind == "quantized" else 1e-3)


def counters(cache):
    names = ("offset", "_idx", "_offset", "rotated", "left_padding")
    return {name: np.array(getattr(cache, name)).tolist() for name in names if hasattr(cache, name)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_prompts_steps_trims_and_looks_in_any_order(backend, twins, kind, seed):
    pair, rng = pair_on(twins, kind), np.random.default_rng(seed)
    assert pair.prompts((1, 9, 30)[seed]) == 1
    for action in rng.choice(["prompt", "step", "trim", "look", "fork"], 14, p=[0.35, 0.3, 0.15, 0.1, 0.1]):
        if action == "prompt":
            assert pair.prompts(int(rng.integers(17, 40))) == 1
        elif action == "step":
            pair.decode(int(rng.integers(1, 9)))
        elif action == "trim" and pair.plain[0].is_trimmable() and pair.plain[0].size() > 3:
            pair.both(lambda cache: cache.trim(3))
        elif action == "look":
            assert counters(pair.cache[0]) == counters(pair.plain[0])
        elif action == "fork":
            pair = pair.fork()
    assert counters(pair.cache[0]) == counters(pair.plain[0])
    assert not pair.reasons("prompt")


def evaluated(array):
    mx.eval(array)
    return array


HOLDS = {
    "itself": lambda keys: keys,
    "a copy": lambda keys: tree_map(lambda x: x.__copy__(), keys),
    "a lazy result": lambda keys: tree_map(lambda x: x + 0, keys),
    "a view": lambda keys: tree_map(lambda x: evaluated(x.flatten()), keys),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("length", [1, 17])
@pytest.mark.parametrize("kind", ["plain", "window", "quantized", "batch of one"])
def test_a_buffer_that_someone_holds_is_not_written_in_place(backend, twins, kind, length, hold):
    pair = pair_on(twins, kind)
    pair.prompts(17)
    pair.decode(2)  # The first step also runs op by op, and assigns into the cache's own array.
    before = tree_map(lambda x: exact(x + 0).ravel(), pair.cache[0].keys)
    mx.synchronize()
    held = HOLDS[hold](pair.cache[0].keys)
    pair.both(lambda cache: cache.trim(12))
    pair.decode(1, length)
    assert not pair.reasons() and not pair.reasons("prompt")
    np.testing.assert_equal(tree_map(lambda x: exact(x).ravel(), held), before)


@pytest.mark.parametrize("kind", ["plain", "quantized"])
def test_evaluating_a_cache_s_state_copies_nothing(backend, twins, kind, monkeypatch):
    """mlx-lm does that between a prompt and its first step."""
    pair = pair_on(twins, kind)
    pair.prompts(33)
    pair.decode(1)  # Compiling copies the cache, to check the program.
    monkeypatch.delattr(positions, "copied")
    for length in (17, 1, 1):
        mx.eval(pair.cache[0].state)
        mx.synchronize()
        pair.decode(1, length)


@pytest.mark.parametrize("kind", ["plain", "window", "quantized"])
def test_a_cache_saves_and_loads_after_a_prompt(backend, twins, kind, tmp_path):
    pair = pair_on(twins, kind)
    pair.prompts(30)
    save_prompt_cache(path := str(tmp_path / "cache.safetensors"), pair.cache)
    pair.cache = load_prompt_cache(path)
    assert pair.prompts(18) == 1


def test_a_cache_of_another_type_runs_op_by_op_and_spoils_nothing(cpu, twins):
    pair = pair_on(twins, "plain")
    with pair.op_by_op():
        pair.decode(1, 5)

    def narrow(cache):
        cache.keys, cache.values = cache.keys.astype(mx.float16), cache.values.astype(mx.float16)

    pair.both(narrow)
    assert pair.prompts(20) == 0
    assert twins(pair.model, cache=[KVCache()]).prompts(20) == 1
