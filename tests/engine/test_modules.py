"""Any module's calls are compiled, whole or in parts."""

import gc
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import KVCache
from oracle import exact
from twins import Twins

import backend_cuda
from backend_cuda.engine import history


@dataclass
class Output:
    logits: mx.array
    hidden: list | None = None


class Pair(NamedTuple):
    logits: mx.array
    name: str


class Wrapper(nn.Module):
    """As mlx-vlm's language models are: ``prepare`` runs before the layers, and the result is a record."""

    def __init__(self, prepare=lambda *_: 1.0, record=Output):
        super().__init__()
        self.inner, self.prepare, self.record = tiny_models.build("llama"), prepare, record
        self.calls = 0

    def __call__(self, tokens, cache=None, **options):
        scale = self.prepare(self, tokens, cache, **options)
        return self.record(self.inner(tokens, cache=cache) * scale, None)


def generate(model, **options):
    cache = [KVCache() for _ in range(tiny_models.LAYERS)]
    calls = [
        model(tiny_models.tokens(1, length, seed), cache=cache, **options) for seed, length in enumerate((5, 1, 1))
    ]
    assert {type(each) for each in calls} == {model.record}
    return np.concatenate([exact(each.logits) for each in calls], axis=1)


def check(model, **options):
    """Return the counters of two runs, which must give the same bits."""
    first, second = generate(model, **options), generate(model, **options)
    counters = backend_cuda.stats()
    with Twins.op_by_op():
        np.testing.assert_allclose(first, generate(model, **options), atol=1e-4 * np.abs(first).max())
    np.testing.assert_array_equal(first, second)
    return counters


@pytest.mark.parametrize("record", [Output, Pair])
def test_a_result_may_be_a_record(backend, small, record):
    counters = check(Wrapper(record=record))
    assert (counters["prompt"], counters["step"]) == ({"traces": 1, "replays": 2}, {"traces": 1, "replays": 4})


def reads_a_value(module, tokens, cache):
    return 1 + tokens.max().item() / 100


def keeps_its_positions(module, tokens, cache):
    if tokens.size > 1:
        module.positions = mx.arange(tokens.size)
    return int(cache[0].offset) + module.positions.size


def counts_its_calls(module, tokens, cache):
    module.calls += 1
    return 1.0


def logs(module, tokens, cache):
    print(end="")
    return 1.0


@pytest.mark.parametrize("prepare", [reads_a_value, keeps_its_positions, counts_its_calls, logs])
def test_a_call_that_cannot_be_compiled_runs_in_parts_from_the_first(backend, small, prepare):
    model = Wrapper(prepare)
    counters = check(model)
    assert counters["parts"] == {"traces": 2, "replays": 6}
    assert "invalidations" not in counters["step"] and "replays" not in counters["step"]
    assert model.calls == 9 * (prepare is counts_its_calls)


def test_a_call_is_whole_again_once_the_obstacle_has_gone(cpu, small):
    model = Wrapper(reads_a_value)
    generate(model)
    model.prepare = lambda *_: 2.0
    assert check(model)["step"]["replays"] == 4


def test_a_number_that_changes_is_no_part_of_the_program(cpu, small):
    def shifted(module, tokens, cache, position, **unused):
        return mx.arange(position, position + tokens.shape[1])[:, None] if tokens.shape[1] == 1 else 1.0

    model = Wrapper(shifted)
    for position in (7, 30, 31):
        check(model, position=position, remaining=position * 2, temperature=position / 10)
    assert Twins.counted("traces") == Twins.counted("traces", "prompt") == 1


def test_a_number_that_python_uses_is_never_stale(cpu, small):
    model = Wrapper(lambda *_, scale: scale * 2)
    for scale in (0.5, 0.25, 3, 4, 1):
        check(model, scale=scale)


def test_shapes_that_keep_changing_stop_being_compiled(cpu, small):
    layers = nn.Sequential(*[nn.Linear(32, 32) for _ in range(6)])
    model = type("Lookup", (nn.Module,), {"__call__": lambda self, x, ids: self.layers(x) * ids.sum()})()
    model.layers = layers
    for count in range(2, 12):
        x, ids = mx.ones((1, 1, 32)), mx.arange(count)
        with Twins.op_by_op():
            expected = model(x, ids)
        assert mx.allclose(model(x, ids), expected, atol=1e-4)
    assert (Twins.counted("traces"), Twins.counted("warm-up")) == (4, 6)


def test_a_small_module_is_left_alone(cpu):
    nn.Sequential(*[nn.Linear(8, 8) for _ in range(5)])(mx.ones((1, 8)))
    assert backend_cuda.stats().keys().isdisjoint({"step", "prompt", "parts"})


def test_training_lets_go_of_the_weights_that_parts_held(cpu, small):
    model = Wrapper(reads_a_value)
    generate(model)
    old = weakref.ref(model.inner.model.norm.weight)
    model.inner.model.norm.weight = old() * 2
    model.prepare = lambda *_: 1.0
    mx.grad(lambda x: model(tiny_models.tokens(1, 4)).logits.sum() * x)(mx.array(1.0))
    gc.collect()
    assert old() is None


def test_a_call_with_no_cache_is_compiled_at_once_after_a_change_unless_those_keep_coming(cpu, small):
    model, tokens = tiny_models.build("llama"), tiny_models.tokens(1, 5)
    for _ in range(3):
        model.model.norm.weight = model.model.norm.weight * 2
        np.testing.assert_array_equal(exact(model(tokens)), exact(model(tokens)))
    for _ in range(40):
        model.model.norm.weight = model.model.norm.weight * 1.01
        model(tokens)
    assert Twins.counted("traces", "prompt") == 1 + history.QUICK_CHANGES


def test_deactivating_keeps_a_call_that_the_program_replaced(cpu):
    class Block(nn.Module):
        def __call__(self, x):
            return x + 1

    hooked = Block.__call__
    Block.__call__ = lambda self, x: 2 * hooked(self, x)
    backend_cuda.deactivate()
    assert Block()(mx.array(1)).item() == 4
