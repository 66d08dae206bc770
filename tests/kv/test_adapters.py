"""Caches of other classes than mlx-lm's."""

import mlx.core as mx
import pytest
import tiny_models
from mlx_lm.models import cache as lm

import backend_cuda
from backend_cuda.kv import adapters


def own_class():
    class Own:
        """It has the usual fields, but its code is too far from the usual to be recognized."""

        def __init__(self):
            self.keys = self.values = None
            self.offset = 0

        def update_and_fetch(self, keys, values):
            if self.keys is not None:
                keys = mx.concat([self.keys[:, :, : self.offset], keys], axis=2)
                values = mx.concatenate([self.values[:, :, : self.offset], values], axis=2)
            self.keys, self.values, self.offset = keys, values, keys.shape[2]
            return keys, values

    return Own


class Labelled(lm.KVCache):
    def __init__(self):
        super().__init__()
        self.label = "mine"


class Halving(lm.KVCache):
    def update_and_fetch(self, keys, values):
        return super().update_and_fetch(keys, values / 2)


class Capped(lm.KVCache):
    def __init__(self):
        super().__init__()
        self.max_size = 3


def replays(twins, make):
    """Return how many of two prompts, and of five steps after each, are compiled."""
    pair = twins("llama", cache=[make() for _ in range(tiny_models.LAYERS)])
    counts = [(pair.prompts(length), pair.decode(5)) for length in (4, 17)]
    return tuple(map(sum, zip(*counts, strict=True)))


def test_a_registered_class_is_compiled_and_stays_an_ordinary_cache(cpu, twins):
    kind = own_class()
    assert not adapters.is_cache(kind)
    backend_cuda.register_cache(kind, like="KVCache")
    pair = twins("llama", cache=[kind() for _ in range(tiny_models.LAYERS)])
    assert (pair.prompts(4), pair.decode(5)) == (1, 5)
    pair.both(lambda cache: setattr(cache, "offset", cache.offset - 2))
    assert pair.decode(3) == 3
    assert mx.allclose(pair.cache[1].keys[:, :, :10], pair.plain[1].keys, atol=1e-4)


COPY = """
class Copy:
    def __init__(self):
        self.keys, self.values, self.offset, self.step = None, None, 0, 8

    def update_and_fetch(self, keys, values):
        start, (batch, heads, tokens, width) = self.offset, keys.shape
        room = mx.zeros((batch, heads, tokens + self.step, width), keys.dtype)
        if self.keys is None:
            self.keys, self.values = room, room * 1
        elif start + tokens > self.keys.shape[2]:
            self.keys = mx.concatenate([self.keys, room], axis=2)
            self.values = mx.concatenate([self.values, room], axis=2)
        self.offset += tokens
        self.keys[..., start : self.offset, :] = keys
        self.values[..., start : self.offset, :] = values
        return self.keys[..., : self.offset, :], self.values[..., : self.offset, :]
"""


def copy_of_the_usual(old="", new=""):
    assert old in COPY
    exec(COPY.replace(old, new), space := {"mx": mx, "__name__": "project"})
    return space["Copy"]


def test_a_copy_of_the_usual_cache_is_recognized(cpu, twins):
    assert replays(twins, type("Child", (copy_of_the_usual(),), {})) == (2, 10)


def test_a_copy_whose_update_is_replaced_later(cpu, twins):
    kind = copy_of_the_usual()
    assert adapters.is_cache(kind)
    kind.update_and_fetch = copy_of_the_usual("= values\n", "= values * 0.99\n").update_and_fetch
    assert replays(twins, kind) == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        ("= values\n", "= values / 2\n"),
        ("..., : self.offset, :", "..., -self.step * 4 * 4 : self.offset, :"),
        ("+= tokens", "= (start + tokens) % 4096"),
        ("+= tokens", "= min(start + tokens, self.limit)"),
        ("return self.keys[..., : self.offset, :]", "return self.keys"),
        ("    def update", "    make_mask = None\n\n    def update"),
        ("    def update", "    __eq__ = lambda *_: True\n\n    def update"),
    ],
)
def test_a_copy_that_was_changed_is_not(change):
    assert not adapters.is_cache(copy_of_the_usual(*change))


def test_moshi_s_caches(cpu):
    module = pytest.importorskip("mlx_audio.sts.models.moshi.modules.kv_cache")
    assert [adapters.is_cache(kind) for kind in (module.KVCache, module.RotatingKVCache)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "like", "error"), [(Labelled, "Cache", ValueError), (Labelled(), "KVCache", TypeError)]
)
def test_registering_refuses(kind, like, error):
    with pytest.raises(error, match="register_cache"):
        backend_cuda.register_cache(kind, like)


@pytest.mark.parametrize(("kind", "expected"), [(Labelled, (2, 10)), (Halving, (0, 0)), (Capped, (0, 0))])
def test_a_subclass_is_compiled_if_it_keeps_the_behaviour(cpu, twins, kind, expected):
    assert replays(twins, kind) == expected


@pytest.mark.parametrize("module", ["mlx_vlm.models.cache", "mlx_audio.lm.models.cache"])
@pytest.mark.parametrize("make", [lambda m: m.KVCache(), lambda m: m.RotatingKVCache(8)], ids=["plain", "rotating"])
def test_other_packages_caches(cpu, twins, module, make):
    module = pytest.importorskip(module)
    assert replays(twins, lambda: make(module)) == (2, 10)


def test_a_window_that_shows_prompts_its_first_tokens(cpu, twins):
    module = pytest.importorskip("mlx_vlm.models.cache")
    assert replays(twins, lambda: module.RotatingKVCache(8, keep=2)) == (1, 10)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_mlx_vlm_s_batches(cpu, twins, name):
    module = pytest.importorskip("mlx_vlm.models.cache")
    model, singles = tiny_models.build(name), []
    for length in (5, 2, 3):
        caches = []
        for theirs in lm.make_prompt_cache(model):
            sizes = [theirs.max_size] if hasattr(theirs, "max_size") else [2] * isinstance(theirs, lm.ArraysCache)
            caches.append(getattr(module, type(theirs).__name__)(*sizes))
        model(tiny_models.tokens(1, length), cache=caches)
        singles.append(caches)
    pair = twins(model, [5, 2, 3], cache=[each[0].merge(each) for each in zip(*singles, strict=True)])
    assert pair.decode(12) == 12
