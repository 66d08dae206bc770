"""The kernels that choose Whisper's tokens, against the packages' own methods."""

import inspect
from itertools import product
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from edge0_cuda_shims.for_whisper import PATCHES

import backend_cuda

VOCABULARY, END, NO_TIMESTAMPS, FIRST_TIMESTAMP = 51865, 50257, 50363, 50364
START = [50258, 50259, 50359]


@pytest.fixture(params=["mlx_whisper.decoding", "mlx_audio.stt.models.whisper.decoding"])
def decoding(request, main_kernels, uncompiled):
    return pytest.importorskip(request.param)


def random_logits(rows):
    """In the odd rows, the timestamps together outweigh every other token, though none does alone."""
    logits = np.random.default_rng(0).normal(size=(rows, VOCABULARY)).astype(np.float32)
    logits[::2, FIRST_TIMESTAMP:] -= 8
    logits[1::2, 7] = 6.5
    logits[:, 100:200] = -np.inf
    return mx.array(logits)


@pytest.mark.parametrize(("sampled", "last_initial"), [(0, 50), (0, None), (1, 50), (2, 50), (3, None)])
def test_timestamp_rules(decoding, sampled, last_initial):
    histories = list(product([5, FIRST_TIMESTAMP, FIRST_TIMESTAMP + 90], repeat=sampled))[-9:]
    tokens = mx.array([[*START, *each] for each in histories for _ in range(2)], mx.int64 if sampled else mx.int32)
    no_timestamps = NO_TIMESTAMPS if last_initial else None
    tokenizer = SimpleNamespace(eot=END, no_timestamps=no_timestamps, timestamp_begin=FIRST_TIMESTAMP)
    rules, logits = decoding.ApplyTimestampRules(tokenizer, len(START), last_initial), random_logits(len(tokens))
    ours = rules.apply(logits, tokens)
    assert backend_cuda.stats()["kernels"]["timestamp_rules"] == 1
    np.testing.assert_array_equal(ours, inspect.unwrap(type(rules).apply)(rules, logits, tokens))


@pytest.mark.parametrize("temperature", [0.0, 0.6])
@pytest.mark.parametrize("ended", [[], [1], [0, 1, 2]])
def test_update(decoding, temperature, ended):
    decoder, logits = decoding.GreedyDecoder(temperature, END), random_logits(3)
    logits[0, END] = 50

    def two_steps(update):
        mx.random.seed(0)
        tokens, total = mx.array([[*START, END if row in ended else 5] for row in range(3)]), mx.ones(3)
        tokens, first, _ = update(decoder, tokens, logits, total)
        return first, *update(decoder, tokens, logits[::-1], total), total

    ours, theirs = two_steps(type(decoder).update), two_steps(inspect.unwrap(type(decoder).update))
    assert backend_cuda.stats()["kernels"]["append_tokens"] == 2
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_method_that_has_changed_is_kept():
    assert [patch.make(random_logits) for patch in PATCHES] == [random_logits] * 4
