"""The gated delta rule against a float64 loop, and against mlx-lm's own."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import assert_accurate, exact, normal, rounded

import backend_cuda
from backend_cuda.ops.gated_delta import DeltaScan, gated_delta, reference
from backend_cuda.runtime import device


def operands(batch, tokens, key_heads, heads, dk, dv, per_channel, dtype, state_dtype=mx.float32):
    rng = np.random.default_rng(0)
    q, k = (rounded(rng.normal(size=(batch, tokens, key_heads, dk)) / dk**0.5, dtype) for _ in range(2))
    g = rounded(rng.uniform(0.8, 1, (batch, tokens, heads, dk)[: 3 + per_channel]), mx.float32)
    beta = rounded(rng.uniform(0, 1, (batch, tokens, heads)), dtype)
    return q, k, normal((batch, tokens, heads, dv), dtype), g, beta, normal((batch, heads, dv, dk), state_dtype, 2)


def loop(arrays, mask):
    q, k, v, g, beta, state = map(exact, arrays)
    y = np.zeros_like(v)
    for b, t, h in np.ndindex(v.shape[:3]):
        if mask is None or mask[b, t]:
            s, key = state[b, h], h // (v.shape[2] // q.shape[2])
            s *= g[b, t, h]
            s += np.outer((v[b, t, h] - s @ k[b, t, key]) * beta[b, t, h], k[b, t, key])
            y[b, t, h] = s @ q[b, t, key]
    return y, state


@pytest.mark.parametrize(
    ("shape", "per_channel", "masked", "dtype", "state_dtype"),
    [
        ((1, 37, 2, 4, 128, 32), False, False, mx.bfloat16, mx.float32),
        ((2, 1, 2, 2, 128, 128), True, False, mx.float32, mx.float32),
        ((3, 16, 1, 3, 24, 20), True, True, mx.float16, mx.float16),
        ((2, 11, 1, 1, 192, 8), False, True, mx.bfloat16, mx.bfloat16),
    ],
)
def test_against_float64(everywhere, shape, per_channel, masked, dtype, state_dtype):
    arrays = operands(*shape, per_channel, dtype, state_dtype)
    mask = np.random.default_rng(1).random(shape[:2]) < 0.7 if masked else None
    y, state = gated_delta(*arrays, mx.array(mask) if masked else None)
    expected_y, expected_state = loop(arrays, mask)
    assert_accurate(y, expected_y, dtype)
    assert_accurate(state, expected_state, state_dtype)


def test_mlx_lm_gets_it_and_agrees_with_its_own_loop(backend):
    from mlx_lm.models import gated_delta as theirs

    arrays = operands(2, 9, 1, 2, 32, 16, False, mx.float32)[:5]
    ours = theirs.gated_delta_ops(*arrays)
    assert backend_cuda.stats()["reference" if backend == "reference" else "kernels"] == {"gated_delta": 1}
    mx.disable_compile()  # Compiling this loop would take longer than all the other tests.
    try:
        expected = [exact(each) for each in theirs.gated_delta_ops.__wrapped__(*arrays)]
    finally:
        mx.enable_compile()
    for mine, stock in zip(ours, expected, strict=True):
        assert_accurate(mine, stock)


def test_mlx_lms_kernel_can_be_called(backend):
    from mlx_lm.models import gated_delta as theirs

    arrays = operands(2, 9, 1, 2, 32, 16, False, mx.float32)
    for mine, expected in zip(theirs.gated_delta_kernel(*arrays), loop(arrays, None), strict=True):
        assert_accurate(mine, expected, mx.float32)


@pytest.mark.parametrize(
    ("shape", "per_channel", "masked", "dtype"),
    [
        ((1, 11, 1, 2, 128, 72), False, False, mx.bfloat16),
        ((2, 7, 2, 2, 24, 20), True, True, mx.float32),
        ((2, 5, 1, 1, 192, 40), False, True, mx.float32),
    ],
)
def test_gradients(kernels, shape, per_channel, masked, dtype):
    arrays = list(operands(*shape, per_channel, dtype))
    arrays[3] = rounded(exact(arrays[3]) * (exact(arrays[3]) > 0.83), mx.float32)  # A decay of zero cannot be undone.
    mask = mx.array(np.random.default_rng(1).random(shape[:2]) < 0.7) if masked else None
    cotangents = [normal(arrays[2].shape, dtype, 3), normal(arrays[5].shape, mx.float32, 4)]
    with mx.stream(mx.cpu):
        wide = ([each.astype(mx.float32) for each in group] for group in (arrays, cotangents))
        expected = [exact(each) for each in mx.vjp(lambda *each: reference(*each, mask), *wide)[1]]
    _, gradients = mx.vjp(lambda *each: gated_delta(*each, mask), arrays, cotangents)
    for ours, theirs, array in zip(gradients, expected, arrays, strict=True):
        assert_accurate(ours, theirs, array.dtype)
    assert backend_cuda.stats()["kernels"]["delta_gradient"] == 1


@pytest.mark.skipif(not hasattr(mx.fast, "gated_delta_update"), reason="this MLX has no such op")
def test_mlxs_own_op_gets_it(backend):
    arrays = operands(2, 9, 1, 2, 32, 16, False, mx.float32)[:5]
    expected = mx.fast.gated_delta_update(*arrays, stream=mx.cpu)
    for mine, stock in zip(mx.fast.gated_delta_update(*arrays), expected, strict=True):
        assert_accurate(mine, exact(stock), stock.dtype)
    assert backend_cuda.stats()["reference" if backend == "reference" else "kernels"] == {"gated_delta": 1}


def test_derivatives(gpu):
    arrays = operands(1, 3, 1, 2, 32, 8, False, mx.float32)

    def derivatives(op):
        outputs, tangents = mx.jvp(op, arrays, arrays)
        return [*tangents, *mx.vjp(op, arrays, outputs)[1]]

    with mx.stream(mx.cpu):
        expected = [exact(each) for each in derivatives(reference)]
    for ours, theirs in zip(derivatives(gated_delta), expected, strict=True):
        assert_accurate(ours, theirs)


def assert_as_the_loop(results, arrays):
    for ours, expected in zip(results, loop(arrays, None), strict=True):
        assert_accurate(ours, expected)


def scanned(arrays, max_tokens):
    """Run one sequence with its length as data."""
    q, _, v, g, _, state = arrays
    op = DeltaScan(tuple(each.dtype for each in arrays), q.shape[2], v.shape[2], q.shape[3], v.shape[3], g.ndim == 4)
    tokens = q.shape[1]
    by_token = [each.swapaxes(0, 1) for each in arrays[:5]]  # As a prompt's row kernel stores them.
    y, state = op.bind(max_tokens, device.target())(*by_token, state, mx.array([tokens]))
    assert y.shape == (1, max_tokens, *v.shape[2:])
    return y[:, :tokens], state


BOTH_DECAYS = pytest.mark.parametrize("per_channel", [False, True], ids=["scalar", "per-channel"])


@BOTH_DECAYS
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_length_as_data(kernels, tokens, per_channel):
    arrays = operands(1, tokens, 1, 2, 128, 32, per_channel, mx.bfloat16)
    assert_as_the_loop(scanned(arrays, 256), arrays)
    assert backend_cuda.stats()["kernels"] == {"gated_delta" if kernels.endswith("75") else "chunked_delta": 1}


@BOTH_DECAYS
@pytest.mark.parametrize("decays", [[1], [0], [0.0067], [0, 1, 1, 1], [1e-30, 1e-3, 0.9]], ids=str)
def test_one_repeated_key_under_extreme_decays(kernels, decays, per_channel):
    q, k, v, g, beta, state = operands(1, 40, 1, 1, 128, 32, per_channel, mx.bfloat16)
    k = rounded(np.broadcast_to(exact(k)[:, :1] / np.linalg.norm(exact(k)[0, 0]), k.shape), k.dtype)
    g = rounded(np.random.default_rng(3).choice(decays, g.shape), g.dtype)
    arrays = q, k, v, g, mx.ones_like(beta), state
    assert_as_the_loop(gated_delta(*arrays), arrays)


@BOTH_DECAYS
def test_a_batch_of_unaligned_views(kernels, per_channel):
    arrays = operands(2, 21, 2, 2, 128, 64, per_channel, mx.bfloat16)
    views = [mx.concatenate([each.flatten()[:1], each.flatten()])[1:].reshape(each.shape) for each in arrays]
    assert_as_the_loop(gated_delta(*views), arrays)


def test_float32_keys_of_a_half_precision_model(kernels):
    q, k, v, g, beta, state = operands(1, 21, 1, 1, 64, 32, True, mx.float32)
    arrays = q, k, v.astype(mx.float16), g, beta, state
    assert_as_the_loop(gated_delta(*arrays), arrays)


@pytest.mark.parametrize(("heads", "per_channel"), [(32, False), (16, True)], ids=["qwen3.5", "ling"])
def test_published_widths(gpu, heads, per_channel):
    arrays = operands(1, 700, 16, heads, 128, 128, per_channel, mx.bfloat16)
    first, again = scanned(arrays, 1024), scanned(arrays, 1024)
    assert_as_the_loop(first, arrays)
    assert all(np.array_equal(exact(a), exact(b)) for a, b in zip(first, again, strict=True))
