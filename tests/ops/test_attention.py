"""Attention over a prompt, against float64."""

import inspect

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import base
from oracle import exact, normal

import backend_cuda
from backend_cuda.ops.attention import CausalAttention
from backend_cuda.runtime import device


def operands(queries, keys, dk=64, dv=64, dtype=mx.float16, batch=1):
    shapes = (batch, 4, queries, dk), (batch, 2, keys, dk), (batch, 2, keys, dv)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def expected(q, k, v, scale, mask=None, sinks=None):
    q, k, v = exact(q), exact(k).repeat(2, 1), exact(v).repeat(2, 1)
    scores, (queries, keys) = scale * q @ k.swapaxes(2, 3), (q.shape[2], k.shape[2])
    if isinstance(mask, str):
        scores = np.where(np.tri(queries, keys, keys - queries), scores, -np.inf)
    elif mask is not None:
        scores = np.where(exact(mask), scores, -1e38) if mask.dtype == mx.bool_ else scores + exact(mask)
    sink = np.broadcast_to(-np.inf if sinks is None else exact(sinks)[:, None, None], (*q.shape[:3], 1))
    scores = np.concatenate([scores, sink], -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights[..., :keys] @ v / weights.sum(-1, keepdims=True)


def check(arrays, **options):
    got = mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, **options)
    assert backend_cuda.stats()["kernels"].get("attention")
    tolerance = 3e-3 if got.dtype == mx.float16 else 2e-2
    np.testing.assert_allclose(exact(got), expected(*arrays, 0.2, **options), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dk", "dv"), [(64, 64), (96, 64), (128, 128), (192, 192), (192, 128), (256, 256)])
def test_causal(kernels, dk, dv):
    dtype = mx.float16 if kernels.endswith("75") or dk == 64 else mx.bfloat16
    for queries, keys in ((2, 2), (70, 70), (5, 131), (140, 400)):
        check(operands(queries, keys, dk, dv, dtype), mask="causal")


@pytest.mark.parametrize("shape", [(80,), (67, 80), (2, 1, 67, 80), (4, 1, 80)])
def test_masks(kernels, shape):
    arrays, bias = operands(67, 80, batch=2), normal(shape, mx.float16)
    check(arrays, mask=bias)
    check(arrays, mask=bias > 0, sinks=normal((4,), mx.float16))


def test_padding_that_sees_nothing_stays_finite(kernels):
    check(operands(9, 9), mask=mx.tri(9, dtype=mx.bool_) & (mx.arange(9) >= 3))


def test_views(kernels):
    q, k, v = operands(7, 9)
    shifted = [mx.concatenate([x.flatten()[:1], x.flatten()])[1:].reshape(x.shape) for x in (q.swapaxes(1, 2), k)]
    check([shifted[0].swapaxes(1, 2), shifted[1], mx.concatenate([v, v], 2)[:, :, :9]], mask="causal")


def test_nan_reaches_only_the_queries_that_see_it(kernels):
    q, k, v = operands(9, 9)
    k[0, 0, 4, 0] = mx.nan
    check([q, k, v], mask="causal")


@pytest.mark.parametrize(("queries", "mask"), [(1, None), (6, "causal")])
def test_a_quantized_cache_attends_as_in_mlx_lm(backend, queries, mask):
    q, k, v = operands(queries, 40, dtype=mx.float32)
    arguments = mx.quantize(k, 32, 4), mx.quantize(v, 32, 4), 0.2, mask, 32, 4
    got = exact(base.quantized_scaled_dot_product_attention(q, *arguments))
    with mx.stream(mx.cpu):
        wanted = exact(inspect.unwrap(base.quantized_scaled_dot_product_attention)(q, *arguments))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_what_the_kernel_lacks_stays_with_mlx(kernels):
    for arrays in (operands(1, 9), operands(9, 9, 80, 80), operands(9, 9, dtype=mx.float32), operands(9, 4)):
        mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, mask="causal")
    assert not backend_cuda.stats()["kernels"]


@pytest.mark.parametrize(("tokens", "position", "window"), [(5, 0, None), (40, 150, 70)])
def test_lengths_as_data(kernels, tokens, position, window):
    q, k, v = operands(tokens, position + tokens)
    sinks = normal((4,), mx.float16)
    buffers = [mx.pad(each, [(0, 0), (0, 0), (0, 9), (0, 0)], constant_values=mx.nan) for each in (k, v)]
    bound = CausalAttention(mx.float16, 4, 2, 64, 64, 0.2, window, True, 2).bind(64, device.target())
    got = bound(mx.contiguous(q[0].swapaxes(0, 1)), *buffers, mx.array([tokens, 0, position]), sinks, buffers[:1])
    ages = mx.arange(position, position + tokens)[:, None] - mx.arange(position + tokens)
    wanted = expected(q, k, v, 0.2, (ages >= 0) & (ages < (window or 2**30)), sinks)
    np.testing.assert_allclose(exact(got)[:tokens], wanted[0].swapaxes(0, 1), atol=3e-3)
