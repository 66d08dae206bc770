"""Every weight format through every kernel, against float64."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, FORMATS, assert_accurate, exact, normal, rounded, weights

import backend_cuda

# Each format meets each dtype in some group size; each case costs several compiles.
CASES = [(name, list(DTYPES)[(i + i // 3) % 3]) for i, name in enumerate(FORMATS) if "bit" in name]
CASES += [(name, dtype) for name in ("4bit-g64", "mxfp4", "mxfp8", "nvfp4") for dtype in DTYPES]


@pytest.mark.parametrize(("format", "dtype"), sorted(set(CASES)))
def test_format(everywhere, format, dtype):
    dtype = DTYPES[dtype]
    w = weights((3, 37, 384), format, dtype)
    first = [each[0] for each in w.packed]

    x = normal((3, 384), dtype)
    assert_accurate(mx.quantized_matmul(x, *first, **w.keywords), exact(x) @ w.dense[0].T, dtype)

    x = normal((3, 37), dtype)
    assert_accurate(mx.quantized_matmul(x, *first, transpose=False, **w.keywords), exact(x) @ w.dense[0], dtype)

    x, indices = normal((64, 1, 384), dtype), np.arange(64) % 3
    out = mx.gather_qmm(x, *w.packed, rhs_indices=mx.array(indices), **w.keywords)
    assert_accurate(out, exact(x) @ w.matrices()[indices], dtype)

    dense = mx.dequantize(*w.packed, dtype=dtype, **w.keywords)
    assert_accurate(dense, w.dense, dtype)
    if everywhere != "reference":
        np.testing.assert_array_equal(exact(dense), exact(rounded(w.dense, dtype)))
        used = backend_cuda.stats()["kernels"].keys()
        assert {"gemv", "vecmat", "route", "dequantize"} <= used and {"matmul", "gemm"} & used


@pytest.mark.parametrize(("group", "dtype"), [(32, "f16"), (64, "f32"), (128, "bf16")])
def test_one_bit(everywhere, monkeypatch, group, dtype):
    try:
        mx.quantize(mx.ones((1, group)), group, 1)
    except ValueError:
        pytest.skip("this MLX has no 1-bit format")
    monkeypatch.setitem(FORMATS, f"1bit-g{group}", ("affine", group, 1))
    test_format(everywhere, f"1bit-g{group}", dtype)


@pytest.mark.parametrize(("format", "k"), [("3bit-g32", 96), ("3bit-g64", 576), ("2bit-g32", 32), ("nvfp4", 48)])
@pytest.mark.parametrize("rows", [1, 40])
def test_rows_that_are_no_multiple_of_16_bytes(kernels, format, k, rows):
    w, x = weights((200, k), format), normal((rows, k))
    assert_accurate(mx.quantized_matmul(x, *w.packed, **w.keywords), exact(x) @ w.dense.T)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(("x", "scales"), [("f32", "bf16"), ("bf16", "f32"), ("f16", "bf16")])
def test_mixed_dtypes_give_float32(everywhere, rows, x, scales):
    w, x = weights((200, 128), dtype=DTYPES[scales]), normal((rows, 128), DTYPES[x])
    assert_accurate(mx.quantized_matmul(x, *w.packed), exact(x) @ w.dense.T, mx.float32)


def test_integer_input_takes_the_weights_dtype(everywhere):
    w, x = weights((64, 64)), mx.array(np.arange(128).reshape(2, 64) % 7)
    assert_accurate(mx.quantized_matmul(x, *w.packed), exact(x) @ w.dense.T, mx.bfloat16)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_activations_far_outside_float16s_range(everywhere, dtype):
    w, sizes = weights((64, 128)), np.array([[1e-30], [1e-8], [1e9], [1e30]])
    x = rounded(exact(normal((4, 128))) * sizes, DTYPES[dtype])
    out = mx.quantized_matmul(x, *w.packed)
    for row in range(4):
        assert_accurate(out[row], exact(x)[row] @ w.dense.T)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("rows", [4, 40])
def test_nan_and_infinity_spoil_only_their_own_row(everywhere, dtype, rows):
    w, values = weights((200, 128)), exact(normal((rows, 128)))
    values[0, 5], values[2, 100] = np.nan, np.inf
    out = mx.quantized_matmul(rounded(values, DTYPES[dtype]), *w.packed)
    assert np.isnan(exact(out)[0]).all() and not np.isfinite(exact(out)[2]).any()
    assert_accurate(out[1::2], values[1::2] @ w.dense.T)


@pytest.mark.skipif("global_scale" not in mx.gather_qmm.__doc__, reason="gather_qmm takes none in this MLX")
@pytest.mark.parametrize("items", [4, 70])
@pytest.mark.parametrize("transpose", [True, False])
def test_nvfp4_global_scales(everywhere, items, transpose):
    w, x = weights((3, 64, 64), "nvfp4"), normal((items, 1, 64))
    amax, indices = np.array([700.0, 3000.0, 90.0]), np.arange(items) % 3
    out = mx.gather_qmm(
        x,
        *w.packed,
        rhs_indices=mx.array(indices),
        transpose=transpose,
        mode="nvfp4",
        global_scale=rounded(amax, mx.float32),
    )
    assert_accurate(out, exact(x) @ (w.matrices(transpose) * amax[:, None, None] / 2688)[indices])
    out = mx.dequantize(*w.packed, mode="nvfp4", global_scale=mx.array(700.0), dtype=mx.float32)
    assert_accurate(out, w.dense * 700 / 2688)
