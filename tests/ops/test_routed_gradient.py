"""The backward pass of a mixture of experts: the untransposed product of routed rows, and the scales' gradient."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, assert_accurate, exact, normal, rounded, weights

import backend_cuda
from backend_cuda.synthetic.models import random_packed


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


def test_from_four_rows_weights_are_rounded_as_on_metal(kernels):
    w, x = weights((64, 128), "4bit-g32"), normal((8, 64))
    out = mx.quantized_matmul(x, *w.packed, transpose=False, **w.keywords)
    expected = rounded(exact(x) @ exact(rounded(w.dense, x.dtype)), x.dtype)
    assert np.mean(exact(out) != exact(expected)) < 0.01


@pytest.mark.parametrize(("items", "rows"), [(64, 1), (3, 19)])
def test_gathered_rows_at_an_odd_offset(kernels, items, rows):
    w, rng = weights((4, 32, 96), "3bit-g32", mx.float16), np.random.default_rng(0)
    x = normal((5 * rows * 32 + 1,), mx.float16)[1:].reshape(5, rows, 32)
    lhs, rhs = rng.integers(0, 5, items), rng.integers(0, 4, items)
    out = mx.gather_qmm(x, *w.packed, mx.array(lhs), mx.array(rhs), transpose=False, **w.keywords)
    assert_accurate(out, exact(x)[lhs] @ w.dense[rhs])
    assert backend_cuda.stats()["kernels"]["transposed"] == 1


@pytest.mark.parametrize(
    ("format", "dtype", "transpose", "shape", "items", "rows", "has_lhs"),
    [
        ("4bit-g64", "bf16", True, (4, 136, 192), 70, 1, False),
        ("3bit-g32", "f32", False, (4, 20, 160), 9, 5, True),
        ("8bit-g128", "f16", True, (2, 2, 7, 128), 5, 3, True),
    ],
)
def test_gradients_of_scales_and_biases(everywhere, format, dtype, transpose, shape, items, rows, has_lhs):
    w, rng, dtype = weights(shape, format, DTYPES[dtype]), np.random.default_rng(0), DTYPES[dtype]
    n, k = shape[-2:] if transpose else shape[:-3:-1]
    x, cotangent = (
        normal((items * rows * k + 1,), dtype)[1:].reshape(items, rows, k),
        normal((items, rows, n), dtype, 2),
    )
    lhs, rhs = rng.integers(0, items, items), rng.choice(4, items, p=[0.6, 0, 0.3, 0.1])

    def product(scales, biases):
        indices = mx.array(lhs) if has_lhs else None, mx.array(rhs)
        return mx.gather_qmm(x, w.packed[0], scales, biases, *indices, transpose, **w.keywords)

    _, (d_scales, d_biases) = mx.vjp(product, w.packed[1:], [cotangent])
    terms, dense = exact(cotangent).swapaxes(1, 2) @ exact(x)[lhs if has_lhs else ...], np.zeros((4, *shape[-2:]))
    np.add.at(dense, rhs, terms if transpose else terms.swapaxes(1, 2))
    scales, biases = (exact(each)[..., None] for each in w.packed[1:])
    codes = np.round((w.dense.reshape(*d_scales.shape, -1) - biases) / scales)
    assert_accurate(d_scales, (dense.reshape(codes.shape) * codes).sum(-1), dtype)
    assert_accurate(d_biases, dense.reshape(codes.shape).sum(-1), dtype)


def test_the_scales_gradient_makes_no_dense_copy_of_the_experts(gpu):
    w, *rest = random_packed((128, 768, 2048))
    x, rhs = normal((512, 1, 2048)), mx.arange(512) % 128
    mx.eval(w, rest, rhs)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(mx.grad(lambda rest: mx.gather_qmm(x, w, *rest, rhs_indices=rhs).sum())(rest))
    assert mx.get_peak_memory() - before < w.nbytes
