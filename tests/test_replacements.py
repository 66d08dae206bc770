"""What replaces one of MLX's functions passes for it."""

import copy
import inspect
import pickle
from pkgutil import resolve_name

import edge0_cuda_shims
import mlx.core as mx
import mlx.nn as nn
import pytest

import backend_cuda
from backend_cuda.runtime import stock
from backend_cuda.step.trace import trace


def outcome(action, value):
    try:
        return action(value)
    except TypeError:
        return TypeError


def traits(function):
    holder = type("Holder", (), {"function": function})()
    actions = (copy.deepcopy, pickle.dumps)
    described = [getattr(function, name, None) for name in ("__name__", "__qualname__", "__doc__")]
    copied = [outcome(action, function) is TypeError for action in actions]
    return holder.function is function, inspect.isfunction(function), described, copied


def test_every_replaced_function_of_mlx():
    backend_cuda.activate("cpu")
    try:
        names = [name for name in edge0_cuda_shims.patched() if name.startswith("mlx.core.") and ".array." not in name]
        ours = {name: traits(resolve_name(name)) for name in names}
    finally:
        backend_cuda.deactivate()
    assert "mlx.core.quantize" in names and ours == {name: traits(resolve_name(name)) for name in names}


@pytest.mark.parametrize("shapeless", [False, True])
@pytest.mark.parametrize("module", [__name__, "mlx.nn.layers.activations"])
def test_a_compiled_function(cpu, uncompiled, shapeless, module):
    def scaled(x, factor=2):
        """Multiply."""
        return factor * x

    scaled.__module__ = module
    ours, theirs = (compile(scaled, shapeless=shapeless) for compile in (mx.compile, stock.compile))
    assert traits(ours) == traits(theirs) and ours.__module__ == module
    assert inspect.signature(ours) == inspect.signature(scaled)
    assert type("Block", (), {"act": ours})().act(mx.array(3), factor=5).item() == 15


def test_a_compiled_module_shows_its_attributes(cpu):
    layer = nn.Linear(2, 3)
    assert mx.compile(layer, shapeless=True).parameters()["weight"] is layer.weight


def test_a_metal_kernel_does_not_bind(cpu):
    kernel = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    assert type("Block", (), {"kernel": kernel})().kernel is kernel


def test_functions_do_not_bind_while_a_step_is_traced(cpu):
    def function(arrays, _integers):
        return [type("Block", (), {"norm": mx.fast.rms_norm})().norm(arrays[0], None, 1e-5)]

    assert [node.shape for node in trace(function, [mx.ones((1, 8))])] == [(1, 8)]
