"""The user's caches stay valid, and writes in place change nothing that anyone else holds."""

import copy
import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from mlx.utils import tree_flatten
from mlx_lm.models import cache as lm
from mlx_lm.models.base import create_attention_mask
from oracle import exact, normal

import backend_cuda
from backend_cuda.kv import positions, quantized, watches

pytestmark = pytest.mark.usefixtures("cpu")


def arrays(tree):
    return [each for _, each in tree_flatten(tree) if isinstance(each, mx.array)]


def with_cache(twins, make, name="llama", prompt=5, batch=1):
    model = tiny_models.build(name)
    pair = twins(model, [prompt] * batch, cache=[make() for _ in model.layers])
    pair.decode(1, prompt)
    return pair


@pytest.mark.parametrize("lengths", [5, [5, 2]])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_more_prefill_between_steps(twins, name, lengths):
    pair = twins(name, lengths)
    for steps in (4, 1, 9, 8):
        pair.decode(steps)
        pair.decode(1, 3)
    assert pair.counted("replays") >= 15


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "falcon_h1"])
def test_save_and_load(twins, tmp_path, name):
    pair = twins(name)
    for steps in (4, 2):
        pair.decode(steps)
        path = str(tmp_path / f"{steps}.safetensors")
        lm.save_prompt_cache(path, pair.cache)
        pair.cache = lm.load_prompt_cache(path)
    assert pair.decode(3) == 3


@pytest.mark.parametrize("lengths", [5, [5, 2]])
def test_trim_hides_the_rows_behind_it(twins, lengths):
    pair = twins("gemma2", lengths)
    pair.decode(6)
    pair.both(lambda layer: layer.trim(4))
    assert pair.decode(3) == 3


@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
def test_nan_in_trimmed_rows_poisons_nothing(twins, name):
    pair = twins(tiny_models.build(name, quantized=False))
    table = pair.model.model.embed_tokens
    table.weight = mx.concatenate([table.weight, mx.full((1, 128), mx.nan)])
    call = pair.model
    pair.model = lambda tokens, cache: call(tokens, cache=cache)[..., : tiny_models.VOCABULARY]
    pair.decode(3)
    for _ in range(3):
        call(mx.array([[tiny_models.VOCABULARY]], mx.uint32), cache=pair.cache)
    lm.trim_prompt_cache(pair.cache, 3)
    assert pair.decode(2) == 2


def test_forks_do_not_see_each_other(twins):
    pair = twins("llama")
    pair.decode(5)
    first, second = pair.fork(), pair.fork()
    pair.both(lambda layer: layer.trim(4))
    for _ in range(3):
        assert pair.decode(1) == first.decode(1) == second.decode(1) == 1


@pytest.mark.parametrize(
    "hold",
    [
        lambda cache: [layer.state for layer in cache],
        lambda cache: [layer.state for layer in copy.deepcopy(cache)],
        lambda cache: [copy.copy(layer).values for layer in cache],
        lambda cache: [vars(layer)["keys"][:, :1] for layer in cache],
    ],
)
def test_held_arrays_keep_their_values(twins, hold):
    pair = twins("gpt_oss")
    pair.decode(5)
    held = arrays(hold(pair.cache))
    before = list(map(exact, held))
    assert pair.decode(4) == 4
    for array, values in zip(held, before, strict=True):
        np.testing.assert_array_equal(exact(array), values)


def test_assignment_to_a_buffer_counts(twins):
    pair = twins("gpt_oss")
    pair.decode(4)
    shared = mx.ones((1, 2, 8, 32))

    def edit(layer):
        layer.keys[:, :, 1] = 3
        if layer.values.shape == shared.shape:
            layer.values[:] = shared

    pair.both(edit)
    assert pair.decode(3) == 3
    assert shared.min() == shared.max() == 1


def test_counters_are_current_and_reading_them_copies_nothing(twins, monkeypatch):
    pair = twins("gpt_oss", [5, 2])
    pair.decode(3)
    monkeypatch.delattr(positions, "copied")
    for _ in range(6):
        assert pair.decode(1) == 1
        for ours, theirs in zip(pair.cache, pair.plain, strict=True):
            assert (ours.size(), ours._idx) == (theirs.size(), theirs._idx)
            assert ours.offset.tolist() == theirs.offset.tolist()
            assert ours.left_padding.tolist() == theirs.left_padding.tolist()


@pytest.mark.parametrize(
    ("size", "keep", "prompt"), [(8, 4, 5), (8, 4, 12), (8, 0, 12), (20, 4, 5), (16, 0, 16), (1, 0, 2)]
)
def test_rotating_caches(twins, size, keep, prompt):
    pair = with_cache(twins, lambda: lm.RotatingKVCache(size, keep), prompt=prompt)
    assert pair.decode(size + 8) == size + 8
    pair.decode(1, 2)
    assert pair.decode(2) == 2


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lm.KVCache, 1),
        (lambda: lm.RotatingKVCache(12), 1),
        (lambda: lm.BatchKVCache([0, 3]), 2),
        (lambda: lm.BatchRotatingKVCache(12, [0, 3]), 2),
    ],
)
def test_a_window_narrower_than_the_cache(twins, make, batch):
    assert with_cache(twins, make, "gpt_oss", batch=batch).decode(22) == 22


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_sequences_leave_and_join_a_batch(twins, name):
    pair = twins(name, [6, 2, 3])
    pair.decode(4)
    pair.both(lambda layer: layer.filter(mx.array([1, 2])))
    pair.batch = 2
    assert pair.decode(3) == 3
    for cache in (pair.cache, pair.plain):
        for layer, other in zip(cache, tiny_models.prefilled(pair.model, [4]), strict=True):
            layer.extend(other)
    pair.batch = 3
    assert pair.decode(3) == 3
    pair.cache, pair.plain = ([layer.extract(2) for layer in cache] for cache in (pair.cache, pair.plain))
    pair.batch = 1
    assert pair.decode(3) == 3


@pytest.mark.parametrize(("name", "lengths"), [("llama", 3), ("gpt_oss", 3), ("gpt_oss", [3, 2])])
def test_random_histories_of_several_forks(twins, name, lengths):
    rng, forks = np.random.default_rng(0), [twins(name, lengths)]
    for action in rng.choice(["step", "prefill", "trim", "fork", "look"], 50, p=[0.5, 0.1, 0.2, 0.1, 0.1]):
        pair = forks[rng.integers(len(forks))]
        if action == "fork":
            forks.append(pair.fork())
        elif action == "trim":
            assert lm.trim_prompt_cache(pair.cache, 1) == lm.trim_prompt_cache(pair.plain, 1)
        elif action == "look":
            assert all(np.array_equal(a.offset, b.offset) for a, b in zip(pair.cache, pair.plain, strict=True))
        else:
            pair.decode(*((2, 1) if action == "step" else (1, 3)))
    assert pair.counted("replays") >= 30


def test_layers_at_different_offsets(twins):
    pair = twins("llama")
    pair.cache[1].trim(2), pair.plain[1].trim(2)
    assert pair.decode(4) == 4


def quantized_pair(twins, name, bits, tolerance=1e-2):
    pair = twins(name, tolerance=tolerance)
    pair.decode(4)
    pair.cache, pair.plain = ([each.to_quantized(32, bits) for each in cache] for cache in (pair.cache, pair.plain))
    return pair


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantized_caches_grow_trim_and_prefill(twins, bits):
    pair = quantized_pair(twins, "llama", bits, 2e-3)
    assert pair.decode(12) == 12
    pair.both(lambda layer: layer.trim(2))
    assert pair.decode(3, 3) == 1
    assert pair.fork().decode(1) == pair.decode(1) == 1


def test_other_quantized_caches_run_op_by_op(twins):
    pair = quantized_pair(twins, "llama", 6)
    pair.both(lambda layer: layer.trim(2))
    assert pair.decode(2) == 0
    assert pair.reasons() == ["declined: a quantized cache of other than 2, 4 or 8 bits"]


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_traced_cache_quantizes_as_mlx_does(bits):
    x = normal((3, 5, 128), mx.float32)
    x[0, 0], x[0, 1], x[0, 2] = 0, 3, mx.abs(x[0, 2])
    for ours, theirs in zip(quantized.quantize(x, 64, bits), mx.quantize(x, 64, bits), strict=True):
        assert ours.dtype == theirs.dtype
        assert mx.array_equal(ours, theirs)


def test_another_stream_continues(twins):
    pair = twins("llama")
    pair.decode(4)
    with mx.stream(mx.new_stream(mx.cpu)):
        assert pair.decode(2) == 2
    assert pair.decode(2) == 2


def test_deactivating_writes_back(twins):
    pair = twins("qwen3_next")
    assert pair.decode(4) == 4
    backend_cuda.deactivate()
    assert not watches.watched
    assert pair.decode(2) == 0


def test_dropped_caches_and_models_are_freed_at_once(twins):
    pair = twins("qwen3_next")
    pair.decode(4)
    layer, survivor = weakref.ref(pair.model.layers[0]), pair.cache[1]
    gc.collect()
    gc.disable()
    try:
        del pair.model
        assert layer() is None
        del pair.cache
        assert (len(watches.watched), survivor.offset) == (1, 9)
        del survivor
        assert not watches.watched
    finally:
        gc.enable()


class Attending(nn.Module):
    """One layer, whose use of the cache a test supplies."""

    def __init__(self, use):
        super().__init__()
        self.table, self.use = normal((tiny_models.VOCABULARY, 8), mx.float32), use

    def __call__(self, tokens, cache):
        x = self.table[tokens][:, None]
        create_attention_mask(x[:, 0], cache[0])
        return self.use(x, *cache[0].update_and_fetch(x, -x), cache[0])


def attending(twins, use):
    pair = twins(backend_cuda.compile_step(Attending(use)), cache=[lm.KVCache()])
    return pair, pair.decode(8)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k, v, _: mx.softmax(x @ k.swapaxes(2, 3), axis=-1) @ v,
        lambda x, k, v, _: (x @ k.swapaxes(2, 3) + 1) @ mx.exp(mx.repeat(v, 2, axis=1)[..., :3]),
        lambda x, k, v, _: mx.logsumexp(x @ k.swapaxes(2, 3), axis=-1) * k.shape[-1] * (k.shape == v.shape),
        lambda x, k, v, cache: x * cache.offset * isinstance(cache, lm.KVCache),
        lambda x, k, v, _: x * (k.shape[2] - 1) / (k + v).size,
        lambda x, k, v, _: x if k.shape[2] < 6 else -x,
        lambda x, k, v, cache: x * mx.arange(cache.offset - 1, cache.offset + 2).sum(),
        lambda x, k, v, cache: x * mx.arange(99.0)[None, cache.offset : cache.offset + 1],
        lambda x, k, v, cache: (x @ k.swapaxes(2, 3) + mx.arange(cache.offset))[..., : k.shape[2]] @ v,
    ],
)
def test_attention_by_hand_ignores_unused_rows(twins, use):
    assert attending(twins, use)[1] == 5


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda x, k, v, _: sum(x for _ in range(k.shape[2])), "length of a cache in Python"),
        (
            lambda x, k, v, _: x * sum(k.shape[2] > i for i in range(99) if i < k.shape[2]),
            "length of a cache in Python",
        ),
        (lambda x, k, v, _: x * len(k[0, 0]), "length of a cache in Python"),
        (lambda x, k, v, _: k.mean(2), "along the length"),
        (lambda x, k, v, _: k[:, :, -1], "along the length"),
        (lambda x, k, v, _: k[:, :, :6].sum(2), "along the length"),
        (lambda x, k, v, _: k, "as long as a cache"),
        (lambda x, k, v, cache: x if cache.offset % 2 else -x, "reads a value"),
        (lambda x, k, v, cache: x * getattr(cache, "keys", v)[0, 0, 0], "reads a cache's 'keys'"),
    ],
)
def test_depending_on_the_length_runs_op_by_op(twins, use, reason):
    pair, replays = attending(twins, use)
    assert replays == 0
    assert any(reason in each for each in pair.reasons())
