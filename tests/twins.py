"""Compiled decoding beside the same model run op by op."""

import copy
import os
from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np
import tiny_models
from mlx.utils import tree_flatten
from oracle import exact

import backend_cuda
from backend_cuda.engine.call import SWITCH


def close(got, expected, tolerance=2e-4):
    got, expected = tree_flatten(got), tree_flatten(expected)
    assert [name for name, _ in got] == [name for name, _ in expected]
    for (_, ours), (_, theirs) in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(exact(ours), exact(theirs), rtol=0, atol=tolerance * np.abs(exact(theirs)).max())


class Twins:
    """One model with two caches: ``cache`` for compiled steps, and ``plain`` for steps op by op."""

    def __init__(self, model, lengths=5, cache=None, tolerance=2e-4):
        self.model = tiny_models.build(model) if isinstance(model, str) else model
        self.cache = tiny_models.prefilled(self.model, lengths) if cache is None else cache
        self.plain = copy.deepcopy(self.cache)
        self.batch, self.tolerance, self.seeds = np.size(lengths), tolerance, count()

    @staticmethod
    @contextmanager
    def op_by_op():
        with mock.patch.dict(os.environ, {SWITCH: "0"}):
            yield

    @staticmethod
    def counted(name, section="step"):
        return backend_cuda.stats().get(section, {}).get(name, 0)

    @staticmethod
    def reasons(section="step"):
        names = backend_cuda.stats().get(section, {})
        return [name for name in names if name.startswith("declined") and SWITCH not in name]

    def fork(self):
        twins = copy.copy(self)
        twins.cache, twins.plain = copy.deepcopy(self.cache), copy.deepcopy(self.plain)
        return twins

    def both(self, change):
        """Call ``change`` with each layer of both caches."""
        for layer in (*self.cache, *self.plain):
            change(layer)

    def prompts(self, *lengths):
        """Feed both prompts of these lengths, compare the logits, and return how many were replayed."""
        before = self.counted("replays", "prompt")
        for length in lengths:
            self.decode(1, length)
        return self.counted("replays", "prompt") - before

    def decode(self, steps, length=1):
        """Feed both the same tokens, compare the logits, and return how many steps were replayed."""
        before = self.counted("replays")
        for _ in range(steps):
            tokens = tiny_models.tokens(self.batch, length, next(self.seeds))
            got = exact(self.model(tokens, cache=self.cache))
            with self.op_by_op():
                expected = exact(self.model(tokens, cache=self.plain))
            assert np.isfinite(expected).all()
            np.testing.assert_allclose(got, expected, rtol=0, atol=self.tolerance * np.abs(expected).max())
        return self.counted("replays") - before
