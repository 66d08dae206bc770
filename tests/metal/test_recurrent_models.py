"""Mamba-2 and RWKV-7 take their Metal kernels, and keep the results and derivatives of their plain ops."""

import inspect
from functools import partial

import mlx.core as mx
import pytest
from metal.harness import assert_close, on_cpu, randoms, runs_kernels
from mlx_lm.models import rwkv7, ssm

import backend_cuda

pytestmark = [*runs_kernels, pytest.mark.usefixtures("uncompiled")]


def mamba(width, tokens=1):
    mixing = 2, tokens, 2, width
    shapes = (2, tokens, 4, 8), (4,), mixing, mixing, (4,), (2, tokens, 4), (4,), (2, 4, 8, width)
    return ssm.ssm_update, inspect.unwrap(ssm.ssm_update), randoms(*shapes, dtype=mx.float32)


def rwkv(width):
    method = rwkv7.Rwkv7TimeMixing._wkv7
    arrays = randoms(*[(1, 3, 2, width)] * 6, (1, 2, width, width), dtype=mx.float32, scale=0.3)

    def loop(*arrays):
        y, state = inspect.unwrap(method)(None, *arrays)
        return y.squeeze(-1), state

    return partial(method, None), loop, arrays


@pytest.mark.parametrize(("case", "label"), [(mamba, "metal_ssm_kernel"), (rwkv, "metal_wkv7_kernel")])
def test_the_kernel_runs_and_can_be_differentiated(case, label):
    patched, original, arrays = case(32)
    outputs = patched(*arrays)
    assert backend_cuda.stats()["kernels"] == {label: 1}
    assert not mx.metal.is_available()
    assert_close(outputs, on_cpu(lambda: original(*arrays)))
    for transform, seeds in ((mx.vjp, list(outputs)), (mx.jvp, arrays)):
        expected = on_cpu(partial(transform, original, arrays, seeds))
        assert_close(transform(patched, arrays, seeds), expected)


def test_the_launchers_can_be_called_as_on_a_mac():
    _, original, arrays = mamba(32)
    assert_close(ssm.ssm_update_kernel(*arrays, (0.001, 100.0)), on_cpu(lambda: original(*arrays)))
    _, original, arrays = rwkv(32)
    assert_close(rwkv7.wkv7_kernel(*arrays), on_cpu(lambda: original(*arrays)))


def test_rwkv_starts_from_an_empty_state():
    patched, original, arrays = rwkv(32)
    assert_close(patched(*arrays[:6], None), on_cpu(lambda: original(*arrays[:6], mx.zeros_like(arrays[6]))))


@pytest.mark.parametrize("case", [partial(mamba, 48), partial(mamba, 32, tokens=2), partial(rwkv, 16)])
def test_shapes_that_the_kernels_get_wrong_keep_the_plain_ops(case):
    patched, _, arrays = case()
    patched(*arrays)
    assert backend_cuda.stats()["kernels"] == {}
