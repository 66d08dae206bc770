"""The stand-in for ``mx.gather_mm`` on thin matrices, against MLX's own on the CPU."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import assert_accurate, exact, normal

from backend_cuda.ops import adapters
from backend_cuda.runtime import stock


@pytest.mark.parametrize(("k", "n"), [(48, 4), (4, 48)])
@pytest.mark.parametrize(("rows", "routes"), [((9,), (9,)), ((2, 3, 1), (2, 3, 2)), ((1, 1), (1, 2))])
def test_values_and_gradients(kernels, k, n, rows, routes):
    a, b = normal((*rows, 1, k), mx.float32), normal((5, k, n), mx.float32, 2)
    indices, cotangent = mx.array(np.random.default_rng(0).integers(0, 5, routes)), normal((*routes, 1, n), mx.float32)

    def results(op):
        outputs, gradients = mx.vjp(lambda a, b: op(a, b, rhs_indices=indices), [a, b], [cotangent])
        return outputs + gradients

    with mx.stream(mx.cpu):
        expected = [exact(each) for each in results(stock.gather_mm)]
    for ours, theirs in zip(results(adapters.gather_mm), expected, strict=True):
        assert_accurate(ours, theirs)
