"""The ops around the products of a long prompt equal stock MLX on the CPU."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import make_prompt_cache
from oracle import assert_accurate, exact, normal

import backend_cuda
from backend_cuda.ops import numbers
from backend_cuda.runtime import device, pacing, stock


@pytest.mark.parametrize(
    ("shape", "dtype", "index"),
    [
        ((50, 1, 256), mx.bfloat16, np.uint32),
        ((50, 9), mx.float16, np.int64),
        ((50,), mx.float32, np.int32),
        ((50, 3), mx.uint8, np.int8),
    ],
)
def test_rows(kernels, shape, dtype, index):
    x = mx.abs(normal(shape) * 20).astype(dtype)[1:]
    indices = np.random.default_rng(0).integers(0 if index == np.uint32 else -49, 49, (7, 11)).astype(index)
    np.testing.assert_array_equal(exact(x[mx.array(indices)]), exact(x)[indices])
    np.testing.assert_array_equal(exact(x[mx.array(3)]), exact(x)[3])
    assert backend_cuda.stats()["kernels"] == {"rows": 2}


def test_take_along_the_last_axis(kernels):
    x, indices = normal((3, 5, 16)), np.random.default_rng(0).integers(-16, 16, (3, 5, 4), np.int32)
    np.testing.assert_array_equal(
        exact(mx.take_along_axis(x, mx.array(indices), -1)), np.take_along_axis(exact(x), indices, -1)
    )
    assert backend_cuda.stats()["kernels"] == {"rows": 1}


def test_transformations_keep_stock_indexing(backend):
    gradient = mx.grad(lambda x: x[mx.array([2, 2, 0], mx.uint32)].sum())(mx.zeros(3))
    assert gradient.tolist() == [1, 0, 2] and not backend_cuda.stats()["kernels"]


@pytest.mark.parametrize(
    ("dims", "traditional", "base", "dtype"),
    [(64, False, 1e4, mx.bfloat16), (24, True, None, mx.float32), (16, False, 1e6, mx.float32)],
)
def test_rope(kernels, dims, traditional, base, dtype):
    x = normal((2, 130, 3, 64), dtype).swapaxes(1, 2)
    freqs = None if base else mx.array(1.0 + np.arange(dims // 2, dtype=np.float32) ** 2)
    options = {"traditional": traditional, "base": base, "scale": 0.5, "offset": 7, "freqs": freqs}
    expected = exact(stock.rope(x.astype(mx.float32), dims, **options, stream=mx.cpu))
    assert_accurate(mx.fast.rope(x, dims, **options), expected, dtype)
    assert backend_cuda.stats()["kernels"] == {"rope": 1}


@pytest.mark.parametrize(("shape", "taps", "dtype"), [((2, 37, 300), 4, mx.bfloat16), ((1, 3, 5), 3, mx.float32)])
def test_depthwise_convolution(kernels, shape, taps, dtype):
    x, w = normal(shape, dtype), normal((shape[2], taps, 1), dtype, seed=2)
    windows = np.lib.stride_tricks.sliding_window_view(exact(x), taps, 1)
    assert_accurate(mx.conv1d(x, w, groups=shape[2]), (windows * exact(w)[..., 0]).sum(-1), dtype)
    assert backend_cuda.stats()["kernels"] == {"depthwise": 1}


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32])
def test_a_number_on_the_gpu_rounds_as_mlx_s_does(kernels, dtype):
    x = normal((numbers.LARGE,), dtype)
    np.testing.assert_array_equal(exact(0.3 * x + 1e-3), exact(mx.add(mx.multiply(0.3, x), 1e-3)))
    assert (x * 0.3).dtype == dtype and numbers._stored.cache_info().hits


def test_a_long_prompt_is_paced_and_unsorted_with_the_same_result(main_kernels, uncompiled, monkeypatch):
    monkeypatch.setenv("EDGE0_STEP", "0")
    monkeypatch.setattr(pacing, "SHORTEST_PROMPT", 40)
    monkeypatch.setattr(pacing, "_LONGEST_DEFERRED", 0)
    model, tokens = tiny_models.build("qwen3_5_moe"), tiny_models.tokens(1, 41)
    with mock.patch.object(device, "target", return_value=None), mx.stream(mx.cpu):
        expected = exact(model(tokens))
    with mock.patch.object(mx, "async_eval", wraps=mx.async_eval) as submit:
        out = model(tokens[:, :40], cache=(cache := make_prompt_cache(model)))
    assert backend_cuda.stats()["kernels"]["rows"] == 3 + len(model.layers)  # The embedding, and each router's scores.
    out = mx.concatenate([out, model(tokens[:, 40:], cache=cache)], 1)
    np.testing.assert_allclose(exact(out), expected, atol=1e-3)
    assert any(call.args[0].ndim > 2 for call in submit.call_args_list)
