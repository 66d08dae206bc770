"""MLX's public ops and their gradients on the GPU, against its CPU stream."""

import mlx.core as mx
import pytest
from differential.comparison import VIEWS, Case, faults
from differential.table import CASES, LEFT_OUT, ODD


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_agrees_with_the_cpu(gpu, name):
    assert not faults(CASES[name])


def test_every_public_op_is_compared_or_left_out():
    modules = {"": mx, **{f"{name}.": getattr(mx, name) for name in ("fast", "fft", "linalg", "random")}}
    public = {
        prefix + name
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if callable(value) and not isinstance(value, type) and not name.startswith("_")
    }
    compared, left_out = {name.partition("-")[0] for name in CASES}, set(" ".join(LEFT_OUT.values()).split())
    assert not public - compared - left_out
    assert not compared & left_out


def test_only_a_difference_is_a_fault():
    def drifting(x):
        return x if x.dtype == mx.float32 else x * 1.1

    assert not faults(Case(mx.tanh, (ODD,)))
    assert len(faults(Case(drifting, (ODD,)))) > len(VIEWS)
