"""Simplified index expressions equal the plain arithmetic, and stay within their claimed range."""

import itertools
import re

import numpy as np
import pytest

from backend_cuda.compiler.codegen.index import flatten, reshape, unflatten, variable


def value(index, **variables):
    text = re.sub(r"\d+u", lambda m: str((int(m[0][:-1]) + 2**31) % 2**32 - 2**31), str(index)).replace("/", "//")
    return eval(text, {"clamp": lambda i, last: min(max(i, 0), last)}, variables)


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    grid = np.array(list(itertools.product(range(6), range(8))))
    pool = [(variable("a", 6), grid[:, 0]), (variable("b", 8), grid[:, 1])]
    for _ in range(25):
        (x, xs), (y, ys) = (pool[i] for i in rng.integers(len(pool), size=2))
        c = int(rng.choice([2, 3, 4, 6, 8, 16]))
        pool += [
            [(x * c + y, xs * c + ys)],
            [(x + c, xs + c)],
            [(x * -1 + x.high, x.high - xs)],
            list(zip(divmod(x, c), divmod(xs, c), strict=True)),
        ][rng.integers(4)]
    for index, expected in pool:
        assert [value(index, a=a, b=b) for a, b in grid] == expected.tolist()
        assert index.low <= expected.min() and expected.max() <= index.high
        clamped = np.array([value((index + -4).clamped(8), a=a, b=b) for a, b in grid])
        inside = (expected >= 4) & (expected < 12)
        assert (clamped[inside] == expected[inside] - 4).all() and ((clamped >= 0) & (clamped < 8)).all()


def test_reshapes_cancel():
    flat = variable("i", 30) * 8 + 3
    assert flatten(reshape(unflatten(flat, (5, 3, 16)), (5, 3, 16), (10, 1, 24)), (10, 1, 24)) == flat
