"""What cannot be lowered is rebuilt with MLX's functions."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import rwkv7, ssm
from oracle import exact, normal

from backend_cuda.compiler import launches
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Op, walk

pytestmark = pytest.mark.usefixtures("backend", "uncompiled")


def assigned(x, index, value):
    x = mx.array(x)
    x[index] = value
    return x


def summed_along(x, i):
    """Only a gradient makes the ScatterAxis that adds."""
    rows, picks = mx.tile(x, (1, 1, 16)), mx.tile(i[:, None], (1, 4, 100))
    return mx.vjp(lambda a: mx.take_along_axis(a, picks, 2), [rows], [rows[..., :300]])[1]


def on_complex(x, _):
    spectrum = mx.fft.rfft(x)
    return [mx.fft.irfft(mx.conj(spectrum)[:, ::2] * 2j, 64), mx.abs(spectrum), mx.fft.ifft2(x).imag]


CASES = {
    "ArcSinh ArcCosh ErfInv": lambda x, i: [mx.arcsinh(x), mx.arccosh(2 + x * x), mx.erfinv(mx.tanh(x) / 2)],
    "Hadamard": lambda x, i: [mx.hadamard_transform(x + 1, 0.5) * 2],
    "DivMod": lambda x, i: [sum(mx.divmod(i + 7, 3)), mx.divmod(i, 2)[1]],
    "Scan": lambda x, i: [mx.cummax(x, 1), mx.cumprod(x, 1, reverse=True), mx.cumsum(mx.tile(x, 8), 2)],
    "View AsStrided": lambda x, i: [x.view(mx.int32) >> 20, mx.as_strided(x.T + 1, (3, 5), (7, 2), 4)],
    "Sort ArgSort": lambda x, i: [mx.sort(mx.tile(x, 40)), mx.argsort(i.astype(mx.int64) + mx.arange(3) * -5)],
    "SearchSorted": lambda x, i: [mx.searchsorted(mx.arange(-2.0, 2.0), x, side="right")],
    "Scatter": lambda x, i: [x.at[i % 2, i].maximum(0.5), x.at[:, i[0], 3:9].multiply(x[:, :3, :6])],
    "ScatterAxis": lambda x, i: [
        mx.put_along_axis(x.reshape(2, -1), mx.arange(200)[None] + i[:, :1], mx.array(1.0), 1),
        *summed_along(x, i),
    ],
    "SliceUpdate": lambda x, i: [assigned(x.flatten(), np.s_[::2], 3), x.flatten().at[1::3].add(2)],
    "DynamicSliceUpdate": lambda x, i: [mx.slice_update(x, x[:, :1, :5], i[0, :2], (1, 2))],
    "MaskedScatter": lambda x, i: [assigned(x, x > 0, x.flatten())],
    "Convolution": lambda x, i: [mx.conv1d(x, x[:, :3] / 8, padding=1)],
    "Quantize": lambda x, i: [mx.dequantize(*mx.quantize(x))],
    "FFT Conjugate Abs Imag": on_complex,
    "logcumsumexp to_fp8 from_fp8": lambda x, i: [mx.logcumsumexp(x, axis=1), mx.from_fp8(mx.to_fp8(x))],
}
"""By the calls that each must leave."""


def calls_in(outputs):
    return [node for node in walk(outputs) if node.op == Op.CALL]


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(exact(ours), exact(theirs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.parametrize("names", CASES)
def test_matches_mlx(names):
    arrays = [normal((2, 4, 64), mx.float32), mx.array([[3, 0, 2], [1, 2, 0]])]
    outputs = trace(lambda inputs, _: CASES[names](*inputs), arrays)
    assert {node.attrs["name"] for node in calls_in(outputs)} >= set(names.split())
    assert_same(launches.build(outputs, None)(arrays, []), CASES[names](*arrays))


def test_only_a_call_with_no_size_in_it_takes_any_length():
    outputs = trace(lambda inputs, _: [mx.cummax(*inputs, 0), mx.as_strided(*inputs, (2,), (2,))], [mx.zeros(4)])
    assert [node.attrs["any_length"] for node in calls_in(outputs)] == [True, False]
    assert_same(outputs[0].attrs["function"]([mx.array([1.0, 3.0, 2.0])]), [mx.array([1.0, 3.0, 3.0])])


def mamba(tokens, has_state):
    shapes = [(1, tokens, 4, 8), (4,), (1, tokens, 2, 32), (1, tokens, 2, 32), (4,), (1, tokens, 4), (4,)]
    return ssm.ssm_update, shapes + [(1, 4, 8, 32)] * has_state


def rwkv(tokens, has_state):
    def recurrence(*arrays):
        return rwkv7.Rwkv7TimeMixing._wkv7(None, *arrays, *[None] * (not has_state))

    return recurrence, [(1, tokens, 2, 32)] * 6 + [(1, 2, 32, 32)] * has_state


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("case", [mamba, rwkv])
def test_a_loop_over_a_prompt_is_one_call_for_any_length(case, has_state):
    def arrays(tokens):
        shapes = case(tokens, has_state)[1]
        return [0.1 * normal(shape, mx.bfloat16, seed) for seed, shape in enumerate(shapes)]

    function = case(1, has_state)[0]
    assert not calls_in(trace(lambda inputs, _: function(*inputs), arrays(1)))
    outputs = trace(lambda inputs, _: function(*inputs), arrays(17))
    [call] = calls_in(outputs)
    assert call.attrs["any_length"]
    assert [(node.shape, node.dtype) for node in outputs] == [(x.shape, x.dtype) for x in function(*arrays(17))]
    assert_same(launches.build(outputs, None)(arrays(3), []), function(*arrays(3)))
