"""Compiled calls that have no caches, against the same module op by op on the CPU in float32."""

import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from oracle import exact, normal
from twins import Twins

from backend_cuda.engine.trees import Arguments

pytestmark = pytest.mark.usefixtures("uncompiled")

WIDTH, HEADS = 64, 2


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.attention, self.norm = nn.MultiHeadAttention(width, HEADS, bias=True), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def __call__(self, x, mask=None):
        x = self.norm(x + self.attention(x, x, x, mask))
        return x + self.down(nn.gelu(self.up(x)))


class Encoder(nn.Module):
    """BERT's structure, with padded sequences and both of its poolers."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.words, self.places = nn.Embedding(100, width), nn.Embedding(512, width)
        self.blocks, self.norm, self.pooler = [Block(width), Block(width)], nn.LayerNorm(width), nn.Linear(width, width)

    def __call__(self, tokens, kept):
        x = self.words(tokens) + self.places(mx.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, ((1 - kept[:, None, None]) * -10000.0).astype(x.dtype))
        x = self.norm(x)
        return x, mx.tanh(self.pooler(x[:, 0])), (x * kept[..., None]).sum(1) / kept.sum(1, keepdims=True)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.table = function, nn.Linear(WIDTH, WIDTH), normal((40, WIDTH), mx.float32)

    def __call__(self, x, *others):
        return self.function(self, self.linear(x), *others)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("backend_cuda.engine.modules.MIN_LAYERS", 1)


def arrays_in(result):
    return Arguments(result, {}).arrays


def check(module, *args, tolerance=1e-4):
    """Return whether the call was replayed."""
    mx.eval(module.eval().parameters(), args)
    before = Twins.counted("replays", "prompt")
    got = list(map(exact, arrays_in(module(*args))))
    with tiny_models.on_the_cpu():
        wide = copy.deepcopy(module)
        wide.set_dtype(mx.float32)
        wide_args = [x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x for x in args]
        expected = list(map(exact, arrays_in(wide(*wide_args))))
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())
    return Twins.counted("replays", "prompt") > before


def padded(sequences, tokens):
    lengths = mx.maximum(tokens - 3 * mx.arange(sequences)[:, None], 1)
    return tiny_models.tokens(sequences, tokens) % 100, (mx.arange(tokens) < lengths).astype(mx.int32)


def test_one_trace_serves_an_encoder_at_every_length(cpu):
    encoder = Encoder()
    assert all(check(encoder, *padded(1, tokens)) for tokens in (5, 2, WIDTH, 70))
    assert Twins.counted("traces", "prompt") == 1


def test_one_trace_serves_every_batch(cpu):
    encoder = Encoder()
    assert all(check(encoder, *padded(*shape)) for shape in ((3, 5), (2, 2), (7, 7), (2, WIDTH), (9, 1)))
    assert Twins.counted("traces", "prompt") == 1


def test_an_encoder_s_kernels(main_kernels):
    encoder = Encoder()
    shapes = [(3, 5), (2, 7)] + [(1, 5), (1, 300), (33, 130)] * (main_kernels == "gpu")
    assert all(check(encoder, *padded(*shape)) for shape in shapes)


@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [
        (lambda m, x: mx.exp(x.swapaxes(0, 1))[-1], True),
        (lambda m, x: x[:, 1:] - x[:, :-1] if x.shape[0] > 1 else x, True),
        (lambda m, x: mx.cumsum(x, 1), True),
        (lambda m, x: x - x.mean(0), False),
        (lambda m, x: x[::-1], False),
        (lambda m, x: x[:2], False),
        (lambda m, x: x * x.shape[0], False),
        (lambda m, x: x * (x.shape[0] * x.shape[1]), False),
        (lambda m, x: x + mx.arange(x.shape[0])[:, None, None], False),
        (lambda m, x: x if x.shape[0] > 3 else -x, False),
        (lambda m, x: x.swapaxes(0, 1).reshape(x.shape), False),
        (lambda m, x: x[:, 0] @ x[:, 1].T, False),
    ],
)
def test_a_batch_is_compiled_only_if_its_sequences_never_meet(cpu, function, is_compiled):
    module = Function(function)
    for shape in ((3, 5), (4, 6)):
        assert check(module, normal((*shape, WIDTH), mx.float32)) == is_compiled


@pytest.mark.parametrize(
    ("shapes", "function"),
    [
        (lambda n: [(n, WIDTH), (n, 8)], lambda m, x, table: x * mx.tile(mx.cos(table), (1, 8))),
        (lambda n: [(1, n, WIDTH), (1, 1, n, 8)], lambda m, x, table: x * mx.tile(table[0], (1, 1, 8))),
        (lambda n: [(1, n, WIDTH), (3, 1, n)], lambda m, x, places: x * (places[0] - places[2])[..., None]),
        (lambda n: [(1, n, WIDTH), (n, n)], lambda m, x, mask: mx.softmax(x @ x.swapaxes(1, 2) + mask, -1) @ x),
        (lambda n: [(1, n, WIDTH), (1, WIDTH)], lambda m, x, row: x * m.linear(row)[:, None]),
    ],
    ids=["rows", "table", "positions", "mask", "modulation"],
)
def test_the_token_axis_is_found_in_each_argument(cpu, shapes, function):
    module = Function(function)
    replayed = [check(module, *(normal(shape, mx.float32) for shape in shapes(n))) for n in (5, 8, 3, 21, WIDTH, 9)]
    assert replayed[:2] == [True, True] and replayed[3] and replayed[5]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.mean(1),
        lambda m, x: x.var(1, ddof=1),
        lambda m, x: x.astype(mx.float16).mean(1),
        lambda m, x: x.mean(),
    ],
)
def test_a_mean_over_the_tokens_is_right_at_every_length(cpu, function):
    module = Function(function)
    for tokens in (5, 21):
        check(module, normal((1, tokens, WIDTH), mx.float32), tolerance=2e-3)


@pytest.mark.parametrize("sequences", [1, 3])
def test_a_table_of_positions_is_sliced_for_the_lengths_that_it_has(cpu, sequences):
    def function(m, x):
        batch, tokens, _ = x.shape
        return x.reshape(batch, tokens, -1) + m.table[2 : tokens + 2].sum(0)

    module = Function(function)
    replayed = [check(module, normal((sequences, tokens, WIDTH), mx.float32)) for tokens in (5, 38, 39, 7)]
    assert replayed == [True, True, False, True]


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS, bias=True)

    def __call__(self, x, context, kept):
        return x + self.attention(x, mx.fast.rms_norm(context, None, 1e-5), context, kept[:, None, None] > 0)


@pytest.mark.parametrize("sequences", [2, pytest.param(1, marks=pytest.mark.gpu)])
def test_attention_to_a_context_of_a_fixed_length(main_kernels, sequences):
    module, context = CrossAttention(), normal((sequences, 41, WIDTH), mx.float32)
    for tokens in (5, 13):
        assert check(module, normal((sequences, tokens, WIDTH), mx.float32, 1), context, padded(sequences, 41)[1])
    assert Twins.counted("traces", "prompt") == 1 and Twins.counted("attention", "kernels") >= 2


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_language_model_with_no_cache(backend, name):
    model = tiny_models.build(name, head_dim=64)
    assert all(check(model, tiny_models.tokens(*shape), tolerance=2e-4) for shape in ((1, 70), (3, 6), (2, 9)))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(mx.float32, 1e-4), (mx.float16, 1e-2)])
@pytest.mark.parametrize("mask_shape", [(5, 1, 1, 90), (5, 1, 90, 90), (HEADS, 90, 90), (90, 90)])
def test_a_wide_block_with_each_kind_of_mask(gpu, dtype, tolerance, mask_shape):
    block = Block(384)
    block.set_dtype(dtype)
    assert check(block, normal((5, 90, 384), dtype), normal(mask_shape, dtype, 1), tolerance=tolerance)
