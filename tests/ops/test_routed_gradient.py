"""The untransposed product of many routed rows, which is the backward pass of a mixture of experts."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, assert_accurate, exact, normal, weights

import backend_cuda


@pytest.mark.parametrize(
    ("format", "dtype", "items", "k", "n"),
    [
        ("4bit-g64", "bf16", 150, 96, 320),
        ("3bit-g32", "f16", 64, 32, 96),
        ("nvfp4", "f16", 70, 64, 48),
        ("mxfp8", "bf16", 64, 32, 64),
        ("8bit-g128", "f32", 70, 40, 128),
    ],
)
def test_uneven_routes(kernels, format, dtype, items, k, n):
    w, x = weights((4, k, n), format, DTYPES[dtype]), normal((items, 1, k), DTYPES[dtype])
    rhs = np.random.default_rng(0).choice(4, items, p=[0.7, 0, 0.25, 0.05])
    out = mx.gather_qmm(x, *w.packed, rhs_indices=mx.array(rhs), transpose=False, **w.keywords)
    assert_accurate(out, exact(x) @ w.dense[rhs], x.dtype)
    on_tensor_cores = dtype == "f16" or (dtype == "bf16" and not kernels.endswith("75"))
    assert backend_cuda.stats()["kernels"] == {"route": 1, "transposed" if on_tensor_cores else "vecmat": 1}


@pytest.mark.parametrize(("items", "rows"), [(64, 1), (3, 19)])
def test_gathered_rows_at_an_odd_offset(kernels, items, rows):
    w, rng = weights((4, 32, 96), "3bit-g32", mx.float16), np.random.default_rng(0)
    x = normal((5 * rows * 32 + 1,), mx.float16)[1:].reshape(5, rows, 32)
    lhs, rhs = rng.integers(0, 5, items), rng.integers(0, 4, items)
    out = mx.gather_qmm(x, *w.packed, mx.array(lhs), mx.array(rhs), transpose=False, **w.keywords)
    assert_accurate(out, exact(x)[lhs] @ w.dense[rhs])
    assert backend_cuda.stats()["kernels"]["transposed"] == 1
