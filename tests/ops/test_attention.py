"""Attention over a prompt, against float64."""

import inspect
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import base
from oracle import exact, normal

import backend_cuda
from backend_cuda.ops.attention import CausalAttention, RowAttention
from backend_cuda.repairs.common import IS_EARLY
from backend_cuda.runtime import device
from backend_cuda.tuning.attention import SPLIT_ABOVE


def operands(queries, keys, dk=64, dv=64, dtype=mx.float16, batch=1, heads=4, key_heads=2):
    shapes = (batch, heads, queries, dk), (batch, key_heads, keys, dk), (batch, key_heads, keys, dv)
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def expected(q, k, v, scale, mask=None, sinks=None):
    group = q.shape[1] // k.shape[1]
    q, k, v = exact(q), exact(k).repeat(group, 1), exact(v).repeat(group, 1)
    scores, (queries, keys) = scale * q @ k.swapaxes(2, 3), (q.shape[2], k.shape[2])
    if isinstance(mask, str):
        scores = np.where(np.tri(queries, keys, keys - queries), scores, -np.inf)
    elif mask is not None:
        scores = np.where(exact(mask), scores, -1e38) if mask.dtype == mx.bool_ else scores + exact(mask)
    sink = np.broadcast_to(-np.inf if sinks is None else exact(sinks)[:, None, None], (*q.shape[:3], 1))
    scores = np.concatenate([scores, sink], -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights[..., :keys] @ v / weights.sum(-1, keepdims=True)


TOLERANCES = {mx.float32: 3e-6, mx.float16: 3e-3, mx.bfloat16: 2e-2}


def check(arrays, **options):
    got = mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, **options)
    assert backend_cuda.stats()["kernels"].get("attention")
    tolerance = TOLERANCES[got.dtype]
    np.testing.assert_allclose(exact(got), expected(*arrays, 0.2, **options), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dk", "dv"), [(64, 64), (96, 64), (128, 128), (192, 192), (192, 128), (256, 256)])
def test_causal(kernels, dk, dv):
    dtype = mx.float16 if kernels.endswith("75") or dk == 64 else mx.bfloat16
    few_queries = [(2, 2), (5, 131)] if dk == 64 or kernels.startswith("gpu") else []  # They take another variant.
    for queries, keys in [(70, 70), (140, 400), *few_queries]:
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
    for arrays in (operands(1, 9), operands(9, 9, 84, 84), operands(9, 4)):
        mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, mask="causal")
    mx.fast.scaled_dot_product_attention(*operands(9, 9), scale=-0.2, mask="causal")
    assert not backend_cuda.stats()["kernels"]


@pytest.mark.skipif(IS_EARLY, reason="this MLX has no window_size")
def test_a_window(kernels):
    arrays, sinks = operands(70, 300), normal((4,), mx.float16)
    got = mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, mask="causal", window_size=150, sinks=sinks)
    assert backend_cuda.stats()["kernels"] == {"attention": 1}
    np.testing.assert_allclose(exact(got), expected(*arrays, 0.2, within(150, 70, 300), sinks), atol=3e-3)


def within(window, queries, keys):
    ages = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return mx.array((ages >= 0) & (ages < (window or keys)))


def check_bound(op, gpu, max_tokens, tokens, position, spare_rows=9):
    """Run with NaN in every row that is not in use, and return the outputs."""
    keys = position + tokens
    q, k, v = operands(tokens, keys, op.dk, op.dv, op.dtype, heads=op.heads, key_heads=op.key_heads)
    sinks = normal((op.heads,), op.dtype) if op.sinks else None
    buffers = [mx.pad(each, [(0, 0), (0, 0), (0, spare_rows), (0, 0)], constant_values=mx.nan) for each in (k, v)]
    integers = mx.array([tokens, 0, position])
    by_token = mx.contiguous(mx.moveaxis(q, 2, 0))  # As a prompt's row kernel stores it: the batch comes second.
    out = op.bind(max_tokens, gpu)(by_token, *buffers, integers, sinks, buffers[:1])
    assert out.shape == (max_tokens, op.heads, op.dv)
    got = exact(out[:tokens])
    wanted = expected(q, k, v, op.scale, within(op.window, tokens, keys), sinks)[0].swapaxes(0, 1)
    tolerance = TOLERANCES[op.dtype]
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
    return got


@pytest.mark.parametrize(("tokens", "position"), [(1, 0), (5, 149), (100, 200)])
def test_lengths_as_data(kernels, tokens, position):
    check_bound(CausalAttention(mx.float16, 4, 2, 64, 64, 0.2, 150, True, 2), device.target(), 128, tokens, position)


def test_split_keys_do_not_depend_on_the_capacity(kernels):
    op, gpu = CausalAttention(mx.float16, 3, 1, 64, 64, 0.2, None, True, 2), replace(device.target(), processors=3)
    alone, merged = (check_bound(op, gpu, 16, 7, 200, spare_rows) for spare_rows in (0, SPLIT_ABOVE))
    assert np.array_equal(alone, merged)
    assert backend_cuda.stats()["kernels"] == {"attention": 2, "merge_splits": 1}
    check_bound(op, gpu, 16, 7, SPLIT_ABOVE + 100)


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "window", "sinks"),
    [(32, 8, 128, None, False), (32, 4, 128, None, False), (16, 2, 256, None, False), (64, 8, 64, 128, True)],
)
def test_published_widths(gpu, heads, key_heads, width, window, sinks):
    op = CausalAttention(mx.bfloat16, heads, key_heads, width, width, width**-0.5, window, sinks, 2)
    for max_tokens, tokens, position in ((64, 61, 200), (1024, 700, 30), (32, 20, 5000)):
        first, again = (check_bound(op, device.target(), max_tokens, tokens, position) for _ in range(2))
        assert np.array_equal(first, again)


def check_rows(op, gpu, sequences, tokens, maxima):
    """Run on one array that has q, k and v side by side, and NaN in every row that is not in use."""
    keys = op.keys or tokens
    q, k, v = operands(tokens, keys, op.dk, op.dv, op.dtype, sequences, op.heads, op.key_heads)
    parts, rows = [x.swapaxes(1, 2).flatten(0, 1).flatten(1) for x in (q, k, v)], sequences * max(tokens, keys) + 1
    parts = [mx.pad(x, [(0, rows - len(x)), (0, 0)], constant_values=mx.nan) for x in parts]
    fused, columns = mx.concatenate(parts, axis=1), np.cumsum([0, *(x.shape[1] for x in parts)]).tolist()
    op = replace(op, places=tuple((columns[-1], column) for column in columns[:-1]))
    shape = [size if has else 1 for size, has in zip((sequences, op.heads, tokens), op.mask_shape, strict=True)]
    mask = normal((*shape, keys), op.dtype) if op.mask_dtype else None
    mask = mask > 0 if op.mask_dtype and op.mask_dtype == mx.bool_ else mask
    assert op.supports(gpu)
    out = op.bind(*maxima, gpu)(fused, fused, fused, mx.array([sequences * tokens, tokens]), mask=mask)
    wanted = expected(q, k, v, op.scale, "causal" if op.causal else mask).swapaxes(1, 2).reshape(-1, op.heads, op.dv)
    tolerance = TOLERANCES[op.dtype]
    np.testing.assert_allclose(exact(out[: len(wanted)]), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "op",
    [
        RowAttention(mx.float16, 2, 1, 72, 72, 0.2, False, 1, mx.bool_),
        RowAttention(mx.float32, 2, 2, 32, 32, 0.2, False, 1, mx.float32),
    ],
    ids=["72", "32"],
)
def test_rows_of_several_sequences(kernels, op):
    check_rows(op, device.target(), 3, 70, (256, 128, 4))
    check_rows(op, device.target(), 5, 1, (256, 128, 8))


def test_rows_attend_to_a_fixed_number_of_others(main_kernels):
    op = RowAttention(mx.float16, 1, 1, 40, 32, 0.2, False, 1, keys=SPLIT_ABOVE + 6)
    check_rows(op, replace(device.target(), processors=4), 2, 3, (8, 4, 2))
    assert backend_cuda.stats()["kernels"] == {"attention": 1, "merge_splits": 1}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [32, 64, 72, 80, 96, 128, 256])
def test_rows_at_published_widths(gpu, dtype, width):
    op = RowAttention(dtype, 12, 6 if width == 128 else 12, width, width, width**-0.5, width == 96, 1)
    op = replace(op, mask_dtype={32: dtype, 80: mx.bool_}.get(width), mask_shape=(True, False, width == 80))
    check_rows(op, device.target(), 7, 130, (1024, 256, 8))
    check_rows(op, device.target(), 1, 77, (128, 128, 1))


def test_float32_keeps_its_precision_at_any_magnitude(kernels):
    """Each key and value has its own scale, so a huge one that is not seen costs the others nothing."""
    q, k, v = operands(20, 90, 72, 128, mx.float32)
    sinks, last = normal((4,), mx.float32), (mx.arange(90) == 89)[:, None]
    check([q, k, v], mask="causal", sinks=sinks)
    arrays = q * 1e-12, mx.where(last, 1e30, k * 1e12), mx.where(last, 1e30, v * 1e-9)
    got = mx.fast.scaled_dot_product_attention(*arrays, scale=0.2, mask="causal", sinks=sinks)
    wanted = expected(*arrays, 0.2, "causal", sinks)
    np.testing.assert_allclose(exact(got)[:, :, :-1] * 1e9, wanted[:, :, :-1] * 1e9, atol=3e-6)


def test_bfloat16_has_its_whole_range(kernels):
    q, k, v = operands(70, 70, dtype=mx.bfloat16)
    check([q * 2.0**30, k * 2.0**-30, v])


def test_float32_over_a_long_cache(gpu):
    """Edge0-8B's heads. The values have one sign, so that truncated sums would show."""
    op = CausalAttention(mx.float32, 16, 16, 192, 128, 192**-0.5, None, False, 2)
    for max_tokens, tokens, position in ((1024, 700, 30), (32, 20, 5000)):
        check_bound(op, device.target(), max_tokens, tokens, position)
    q, k, v = operands(128, 32768, 192, 128, mx.float32, heads=1, key_heads=1)
    check([q / 8, k, v + 4], mask=mx.arange(32768) > 0)
