"""mlx-lm's shapeless activations as generated kernels."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal, rounded

import backend_cuda


def as_library(function):
    function.__module__ = "mlx_lm.models.example"
    return mx.compile(function, shapeless=True)


def gated(x, gate, scale, limit=7.0):
    return (mx.clip(x, -limit, limit) + 1) * mx.sigmoid(gate.astype(mx.float32) * scale)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_any_shape_and_broadcast(kernels, dtype):
    compiled = as_library(lambda *args, **kwargs: gated(*args, **kwargs))
    for shapes in [((3, 700, 8), (3, 700, 8), (8,)), ((2, 5, 3), (2, 5, 3), (3,)), ((4, 6), (4, 1), ())]:
        x, gate, scale = (normal((1 + np.prod(each, dtype=int),), dtype)[1:].reshape(each) for each in shapes)
        with mx.stream(mx.cpu):
            expected = gated(x, gate, scale, limit=0.5)
        out = compiled(x, gate, scale, limit=0.5)
        assert out.dtype == expected.dtype
        np.testing.assert_allclose(exact(out), exact(expected), rtol=1e-5)
    assert backend_cuda.stats()["kernels"] == {"pointwise": 3}


@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.max(), lambda x: x.T + 1, lambda x: mx.zeros_like(x), lambda x: x + normal((4,)), lambda x: [-x]],
)
def test_other_functions_are_left_to_mlx(kernels, uncompiled, function):
    x = normal((4, 4))
    assert repr(as_library(function)(x)) == repr(function(x))
    assert not backend_cuda.stats()["kernels"]


def test_one_op_on_a_small_array_is_left_to_mlx(kernels, uncompiled):
    relu = as_library(lambda x: mx.maximum(x, 0))
    for rows, launches in ((64, {}), (2048, {"pointwise": 1})):
        x = normal((rows, 256))
        np.testing.assert_array_equal(exact(relu(x)), np.maximum(exact(x), 0))
        assert backend_cuda.stats()["kernels"] == launches


def test_every_quotient_of_two_bfloat16_mantissas_is_exact(kernels):
    values = 1 + np.arange(128) / 128
    a, b = (rounded(each, mx.bfloat16) for each in np.meshgrid(values, values * 2.0**100))
    got = exact(as_library(lambda a, b: -(a / b))(a, b))
    assert backend_cuda.stats()["kernels"]["pointwise"]
    np.testing.assert_array_equal(got, -exact(rounded(exact(a) / exact(b), mx.bfloat16)))
