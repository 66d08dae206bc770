"""The products of small unquantized matrices, against float64."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal

from backend_cuda.ops import thin
from backend_cuda.runtime import device


@pytest.mark.parametrize(
    ("x_dtype", "dtype", "k", "x_columns", "widths"),
    [
        (mx.bfloat16, mx.float16, 2056, (0, 0, 0), (16, 2, 40)),
        (mx.float16, mx.float16, 16, (32, 0, 16), (300, 2, 256)),
        (mx.bfloat16, mx.bfloat16, 72, (0,), (128,)),
        (mx.float32, mx.float16, 264, (0,), (16,)),
        (mx.float16, mx.bfloat16, 64, (8,), (33,)),
    ],
)
def test_results_lie_side_by_side(kernels, x_dtype, dtype, k, x_columns, widths):
    gpu, tokens, max_tokens = device.target(), 37, 128
    if not thin.suits(dtype, k, max(widths), gpu):
        pytest.skip("this GPU has no tensor cores for the type")
    x = normal((tokens, max(x_columns) + k), x_dtype)
    matrices = [normal((width, k), dtype, seed) for seed, width in enumerate(widths)]
    op = thin.ThinProducts(x_dtype, dtype, k, x.shape[1], x_columns, widths)
    [out] = op.launch([mx.array([tokens]), x, *matrices], max_tokens, gpu)
    assert out.shape == (max_tokens, op.columns[-1])
    for matrix, x_column, column in zip(matrices, x_columns, op.columns, strict=False):
        expected = exact(x.astype(dtype))[:, x_column : x_column + k] @ exact(matrix).T
        got = exact(out)[:tokens, column : column + len(matrix)]
        np.testing.assert_allclose(got, expected, rtol=float(mx.finfo(dtype).eps), atol=1e-3)


def test_a_wide_product_keeps_float32_s_precision(main_kernels):
    x, matrix = normal((33, 1536), mx.float32), normal((40, 1536), mx.bfloat16, seed=2)
    op = thin.ThinProducts(mx.float32, mx.bfloat16, 1536, 1536, (0,), (40,), is_wide=True)
    [out] = op.launch([mx.array([33]), x, matrix], 64, device.target())
    expected = exact(x) @ exact(matrix).T
    assert np.linalg.norm(exact(out)[:33] - expected) < 1e-6 * np.linalg.norm(expected)
