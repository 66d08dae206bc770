"""Caches that are plain arrays, which grow by ``mx.concatenate``, and the keys of cross-attention."""

import gc
import runpy
from itertools import islice
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from twins import Twins, close

from backend_cuda.kv import contexts

LLAMA = runpy.run_path(str(Path(__file__).parents[2] / "examples/tuple_cache_llama.py"))
WIDTH, HEADS = 64, 2


def llama(**options):
    return LLAMA["build"](**{"dtype": mx.float32} | options)


def decode(model, cache, plain, steps, seed=0, batch=1, tolerance=2e-4):
    """Feed the same tokens to compiled steps and to plain ones, and return both caches."""
    for step in range(steps):
        tokens = tiny_models.tokens(batch, 1, seed + step)
        logits, cache = model(tokens, cache)
        with Twins.op_by_op():
            expected, plain = model(tokens, plain)
        close((logits, cache), (expected, plain), tolerance)
    return cache, plain


def prefilled(model, length, batch=1):
    with Twins.op_by_op():
        return model(tiny_models.tokens(batch, length))[1]


@pytest.mark.parametrize("fast", [True, False])
def test_one_trace_serves_a_growing_tuple_cache(cpu, small, fast):
    model = llama(fast=fast)
    for length in (13, 1, 30):
        cache = prefilled(model, length)
        decode(model, cache, cache, 6)
    assert (Twins.counted("traces"), Twins.counted("replays")) == (1, 18)


def test_the_kernel_appends_in_place(main_kernels, small):
    model = llama(fast=False, dtype=mx.bfloat16)
    cache = prefilled(model, 13, batch=2)
    decode(model, cache, cache, 5, batch=2, tolerance=0.03)
    assert (Twins.counted("replays"), Twins.counted("rebuilds")) == (5, 0)


def test_a_cache_is_copied_only_when_it_outgrows_its_buffer(cpu, small, monkeypatch):
    model, copies, copied = llama(), [], contexts.positions.copied
    cache = prefilled(model, 5)
    _, cache = model(tiny_models.tokens(1, 1), cache)
    monkeypatch.setattr(contexts.positions, "copied", lambda *args: copies.append(args[2]) or copied(*args))
    for _ in range(20):
        _, cache = model(tiny_models.tokens(1, 1), cache)
    assert copies == [32] * 4


def test_an_old_cache_can_be_used_again(backend, small):
    model = llama()
    cache = prefilled(model, 5)
    fork, plain_fork = decode(model, cache, cache, 2)
    first, plain_first = decode(model, fork, plain_fork, 2, seed=10)
    decode(model, fork, plain_fork, 3, seed=20)
    decode(model, first, plain_first, 2, seed=30)
    close(fork, plain_fork)


def test_a_cache_can_be_edited(backend, small):
    model = llama()
    cache = prefilled(model, 5)
    cache, plain = decode(model, cache, cache, 2)
    for each in (cache, plain):
        each[1][0][:, :, 2] = 0
    cache, plain = decode(model, cache, plain, 2)
    trimmed = ([(k[:, :, :-3], v[:, :, :-3]) for k, v in each] for each in (cache, plain))
    decode(model, *trimmed, 2)
    assert Twins.counted("replays") == 6


def test_buffers_die_with_their_cache(cpu, small):
    model = llama()
    before = len(contexts._chains)
    cache = model(tiny_models.tokens(1, 1), prefilled(model, 5))[1]
    assert len(contexts._chains) == before + 1
    del cache
    gc.collect()
    assert len(contexts._chains) == before


def test_layers_that_a_loop_calls_are_compiled(cpu, small):
    model, prompt = llama(), mx.arange(7)
    with Twins.op_by_op():
        expected = list(islice(model.generate(prompt), 6))
    assert list(islice(model.generate(prompt), 6)) == expected
    assert Twins.counted("replays") == 5 * len(model.layers)


class Decoder(nn.Module):
    """As in speech models: learned positions, heads that are split after the cache, and the scores as a result."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(tiny_models.VOCABULARY, WIDTH), mx.random.normal((12, WIDTH))
        self.linears = [nn.Linear(WIDTH, WIDTH) for _ in range(5)]

    def attend(self, q, k, v, mask=0.0):
        q, k, v = (x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for x in (q, k, v))
        scores = q @ k.swapaxes(2, 3) * 0.2 + mask
        return (mx.softmax(scores, -1) @ v).swapaxes(1, 2).flatten(2), scores

    def __call__(self, tokens, encoded, padding, cache):
        offset = cache[0].shape[1]
        x = self.embedding(tokens) + self.positions[offset : offset + 1]
        for i in range(2):
            cache[i] = mx.concatenate([cache[i], self.linears[i](x)], axis=1)
        x += self.attend(self.linears[2](x), *cache)[0]
        attended, scores = self.attend(self.linears[3](x), encoded, encoded, padding)
        return self.linears[4](x + attended), cache, scores


def transcribe(model, frames, steps):
    mx.random.seed(frames)
    encoded, padding = mx.random.normal((1, frames, WIDTH)), mx.where(mx.arange(frames) < frames - 1, 0, -1e9)
    cache = [mx.random.normal((1, 3, WIDTH)) for _ in range(2)]
    plain = list(cache)
    for step in range(steps):
        arguments = tiny_models.tokens(1, 1, step), encoded, padding.reshape(1, 1, 1, -1)
        got = model(*arguments, cache)
        with Twins.op_by_op():
            expected = model(*arguments, plain)
        assert got[1] is cache
        close((got[0], cache, got[2][..., :-1]), (expected[0], plain, expected[2][..., :-1]))


def test_one_trace_serves_every_length_of_cross_attention(main_kernels, small):
    model = Decoder()
    for frames in (7, 4, 11):
        transcribe(model, frames, 4)
    assert (Twins.counted("traces"), Twins.counted("replays")) == (1, 12)


def test_a_position_past_a_table_fails_as_it_does_op_by_op(cpu, small):
    model = Decoder()
    transcribe(model, 5, 9)
    with pytest.raises(ValueError, match="reshape"):
        transcribe(model, 5, 10)
    assert Twins.counted("replays") == 18
