"""Attention over parts of a cache, its gradient at low scores, and ``force_fused``."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal
from repairs.graphs import drawn, names

from backend_cuda.repairs.common import IS_EARLY

WINDOWS = {
    "slice": lambda x: x[:, :, 100:400],
    "end of a prefix": lambda x: x[..., :400, :][..., -256:, :],
    "three axes": lambda x: x.flatten(0, 1)[:, 1:257].reshape(2, 2, 256, 64),
    "split": lambda x: mx.split(x, 2, axis=2)[1],
    "batch reversed": lambda x: x[::-1],
    "flip": lambda x: mx.flip(x, 0),
    "as_strided": lambda x: mx.as_strided(x, (2, 2, 300, 64), (65536, 32768, 64, 1), 6400),
}


def attend(q, k, v, **options):
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.125, **options)


def assert_close(got, stock, function, *arrays, tolerance=1e-2):
    wanted = exact(stock(lambda: function(*(each.astype(mx.float32) for each in arrays)))())
    np.testing.assert_allclose(exact(got), wanted, atol=tolerance * abs(wanted).max())


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_one_query_over_a_window_of_a_cache(repaired, stock, window):
    q, cache = normal((2, 4, 1, 64), mx.float16), normal((2, 2, 512, 64), mx.float16, 2)
    assert "Concatenate" in names(window, cache)

    def function(q, cache):
        return attend(q, window(cache), window(cache))

    assert_close(function(q, cache), stock, function, q, cache)


def test_the_start_of_a_cache_is_not_copied(repaired):
    q, cache = normal((1, 4, 1, 64)), normal((1, 2, 512, 64))
    for length in (256, 300, 512):
        assert "Concatenate" not in names(lambda q, x, n=length: attend(q, x[..., :n, :], x[..., :n, :]), q, cache)


def test_keys_and_values_from_caches_of_two_sizes(repaired, stock):
    q, k, v = (normal((1, 2, rows, 64), mx.float16, rows) for rows in (1, 512, 768))

    def function(q, k, v):
        return attend(q, k[:, :, :300], v[:, :, :300])

    mx.eval(function(q, k, k))  # MLX would use this plan again.
    assert names(function, q, k, v).count("Concatenate") == 2
    assert_close(function(q, k, v), stock, function, q, k, v)


@pytest.mark.parametrize("mask", [None, np.tri(128, 192, 64, dtype=bool)], ids=["unmasked", "masked"])
def test_the_gradient_at_low_scores(repaired, stock, mask):
    q, k, v = (normal((1, 1, rows, 64), mx.float16, seed) * 0.1 for seed, rows in enumerate((128, 192, 192)))
    q[..., 0], k[..., 0], mask = 8, -120, None if mask is None else mx.array(mask)

    def gradient(q, k, v):
        return mx.grad(lambda q: attend(q, k, v, mask=mask).astype(mx.float32).sum())(q)

    assert "Pad" in drawn(gradient(q, k, v)) and mx.isfinite(gradient(q, k, v)).all()
    assert_close(gradient(q, k, v)[..., 1:], stock, lambda *x: gradient(*x)[..., 1:], q, k, v, tolerance=0.2)


def test_the_gradient_for_cotangents_of_two_layouts(repaired, stock):
    q, k, v, cotangent = (normal((1, 2, 128, 64), mx.float16, seed) for seed in range(4))

    def gradient(q, k, v, cotangent):
        return mx.stack(mx.vjp(lambda *x: attend(*x, mask="causal"), [q, k, v], [cotangent])[1])

    for layout in (cotangent, mx.contiguous(cotangent.swapaxes(1, 2)).swapaxes(1, 2)):
        assert_close(gradient(q, k, v, layout), stock, gradient, q, k, v, cotangent)


@pytest.mark.skipif(IS_EARLY, reason="this MLX has no window_size")
@pytest.mark.parametrize("keys", [128, 192])
@pytest.mark.parametrize("mask", [None, "causal", "bool", "added"])
def test_the_gradient_within_a_window(repaired, stock, mask, keys):
    q, k, v = (normal((1, 2, rows, 64), mx.float16, seed) for seed, rows in enumerate((128, keys, keys)))
    mask = {"bool": mx.arange(keys) % 3 > 0, "added": normal((128, keys), mx.float16)}.get(mask, mask)

    def gradient(*operands):
        return mx.grad(lambda *x: attend(*x, mask=mask, window_size=5).square().sum(), 1)(*operands)

    assert_close(gradient(q, k, v), stock, gradient, q, k, v)


@pytest.mark.parametrize(("queries", "dtype"), [(9, mx.float16), (1, mx.float16), (9, mx.float32)], ids=str)
def test_force_fused_takes_what_metal_fuses(repaired, stock, queries, dtype):
    q, k = normal((1, 4, queries, 192), dtype), normal((1, 2, 40, 192), dtype, 2)
    assert_close(attend(q, k, k, force_fused=True), stock, attend, q, k, k)


def test_queries_that_a_batch_shares(repaired, stock):
    def function(q, k):
        return attend(mx.broadcast_to(q, (2, 4, 9, 40)), k, k)

    q, k = normal((9, 40), mx.float16), normal((2, 2, 37, 40), mx.float16, 2)
    assert "Contiguous" in drawn(function(q, k))
    assert_close(function(q, k), stock, function, q, k)


def test_the_gradient_for_one_repeated_head_of_keys(repaired, stock):
    def gradient(q, k):
        return mx.grad(lambda k: attend(q, *[mx.repeat(k, 2, 1)] * 2, mask="causal").astype(mx.float32).sum())(k)

    q, k = normal((1, 2, 128, 64), mx.float16), normal((1, 1, 128, 64), mx.float16, 2)
    assert_close(gradient(q, k), stock, gradient, q, k, tolerance=3e-2)


def test_more_sequences_than_the_grid_holds(repaired, stock):
    q, k = normal((2050, 1, 1, 64), mx.float32), normal((2050, 1, 2, 64), mx.float32, 2)
    assert "Concatenate" in names(attend, q, k, k)
    assert_close(attend(q, k, k), stock, attend, q, k, k, tolerance=1e-5)
