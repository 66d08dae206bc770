"""Objects among a call's arguments that hold a hand-written cache, and that the call changes."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from twins import Twins, close

from backend_cuda.engine.history import FIRST_KINDS


class Growing:
    scale = 1.0

    def __init__(self):
        self.keys = self.values = None
        self.offset, self.share = 0, 0.5

    def update_and_fetch(self, keys, values):
        self.offset += keys.shape[2]
        if self.keys is not None:
            keys, values = mx.concatenate([self.keys, keys], axis=2), mx.concatenate([self.values, values], axis=2)
        self.keys, self.values = keys, values
        return keys * self.scale if self.scale != 1 else keys, values


@dataclass
class Record:
    keys: mx.array | None = None
    values: mx.array | None = None

    @property
    def offset(self):
        return 0 if self.keys is None else self.keys.shape[2]

    def update_and_fetch(self, keys, values):
        self.keys = keys if self.keys is None else mx.concatenate([self.keys, keys], axis=2)
        self.values = values if self.values is None else mx.concatenate([self.values, values], axis=2)
        return self.keys, self.values


def run(model, caches, tokens, seed=0):
    """Give the same tokens to a compiled call and to a plain one."""
    tokens = tiny_models.tokens(1, tokens, seed)
    logits = model(tokens, cache=caches[0])
    with Twins.op_by_op():
        expected = model(tokens, cache=caches[1])
    close([logits, *[(x.keys, x.values) for x in caches[0]]], [expected, *[(x.keys, x.values) for x in caches[1]]])
    assert [(type(x.offset), x.offset) for x in caches[0]] == [(int, x.offset) for x in caches[1]]


def twin_caches(kind):
    return [[kind() for _ in range(tiny_models.LAYERS)] for _ in range(2)]


@pytest.mark.parametrize("kind", [Growing, Record])
def test_one_trace_serves_a_cache_that_concatenates(main_kernels, small, kind):
    model = tiny_models.build("llama")
    for length in (13, 30):
        run(model, caches := twin_caches(kind), length)
        for seed in range(5):
            run(model, caches, 1, seed)
    assert (Twins.counted("traces"), Twins.counted("replays")) == (1, 10)
    assert (Twins.counted("traces", "prompt"), Twins.counted("replays", "prompt")) == (1, 2)


def test_a_follow_up_prompt_and_a_change_to_the_class(cpu, small, monkeypatch):
    model, caches = tiny_models.build("llama"), twin_caches(Growing)
    for tokens in (7, 1, 1, 4, 1, 1):
        run(model, caches, tokens)
    assert (Twins.counted("replays"), Twins.counted("traces", "prompt"), Twins.counted("traces", "parts")) == (4, 1, 0)
    monkeypatch.setattr(Growing, "scale", 3.0)
    run(model, caches, 1)
    assert Twins.counted("invalidations")


class Counter:
    def __init__(self, count):
        self.count = count


class Counting(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.inner, self.change = tiny_models.build("llama"), change

    def __call__(self, tokens, state):
        self.change(state)
        return self.inner(tokens)


def add_one(counters):
    for each in counters:
        each.count += 1


def test_an_object_that_is_given_twice(cpu):
    model, token = Counting(add_one), tiny_models.tokens(1, 1)
    for shared in (False, True, False):
        counters = [Counter(5)] * 2 if shared else [Counter(5), Counter(5)]
        for _ in range(3):
            model(token, counters)
        assert [each.count for each in counters] == [11 if shared else 8] * 2
    assert Twins.counted("replays") == 6


def double(counters):
    counters[0].count *= 2


def mark(counters):
    counters[0].marked = counters[0].count = counters[0].count + 1


def test_changes_that_no_program_makes_happen_once(cpu):
    for change, expected in ((double, 40), (mark, 8)):
        model, counters = Counting(change), [Counter(5)]
        for _ in range(3):
            model(tiny_models.tokens(1, 1), counters)
        assert counters[0].count == expected


def test_an_object_that_holds_itself(cpu):
    model, counters = Counting(add_one), [Counter(5)]
    counters[0].siblings = counters
    model(tiny_models.tokens(1, 1), counters)
    assert (counters[0].count, Twins.counted("declined: an argument or result of type Counter")) == (6, 1)


def test_a_list_that_keeps_growing_stops_being_compiled(cpu):
    model, seen = Counting(lambda seen: seen.append("token")), []
    for _ in range(20):
        model(tiny_models.tokens(1, 1), seen)
    assert (len(seen), Twins.counted("traces")) == (20, FIRST_KINDS)
