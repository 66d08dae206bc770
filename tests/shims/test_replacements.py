"""What replaces one of MLX's functions passes for it."""

import copy
import inspect
import pickle
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from pkgutil import resolve_name

import edge0_cuda_shims
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from edge0_cuda_shims import for_metal, for_mlx_lm
from oracle import exact, normal

import backend_cuda
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.runtime import stock


@contextmanager
def patched():
    backend_cuda.activate("cpu")
    try:
        yield
    finally:
        backend_cuda.deactivate()


def outcome(action, value):
    try:
        return action(value)
    except (TypeError, ValueError) as error:
        return type(error)


def traits(function):
    holder = type("Holder", (), {"function": function})()
    actions = (copy.deepcopy, pickle.dumps)
    described = [getattr(function, name, None) for name in ("__name__", "__qualname__", "__doc__")]
    copied = [outcome(action, function) is TypeError for action in actions]
    return holder.function is function, inspect.isfunction(function), described, copied


def test_every_replaced_function_of_mlx():
    with patched():
        names = [name for name in edge0_cuda_shims.patched() if name.startswith("mlx.core.") and ".array." not in name]
        ours = {name: traits(resolve_name(name)) for name in names}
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


def test_replaced_functions_of_mlx_lm_keep_their_parameters():
    def parameters(function):
        found = inspect.signature(function, follow_wrapped=False).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    patches = [each for shim in (for_metal, for_mlx_lm) for each in shim.PATCHES if each.module.startswith("mlx_lm.")]
    found = ((each, attrgetter(each.attribute), import_module(each.module)) for each in patches)
    found = [(get, module) for each, get, module in found if hasattr(module, each.attribute.partition(".")[0])]
    originals = [get(module) for get, module in found]
    with patched():
        for (get, module), original in zip(found, originals, strict=True):
            assert callable(get(module))
            if original is not None:  # Another package's copy of the function may take more.
                assert parameters(get(module))[: len(parameters(original))] == parameters(original)


@pytest.mark.parametrize(
    "call",
    [
        lambda op, x: op.conv1d(x, x[:, :3, :3, :1], groups=2),
        lambda op, x: op.take_along_axis(x, mx.zeros((2, 5, 5, 1), mx.int32), -1),
        lambda op, x: op.take_along_axis(x, indices=mx.array([7, 3]), axis=None),
        lambda op, x: op.take_along_axis(x, mx.ones((2, 5, 5, 1), mx.int32)),
        lambda op, x: op.dequantize(*mx.quantize(mx.tile(x, 16)[0, 0], 32), 32, 4, "affine", None, mx.float16),
    ],
)
def test_argument_forms(everywhere, call):
    x = normal((2, 5, 5, 2), mx.float32)
    with mx.stream(mx.cpu):
        expected = outcome(lambda x: exact(call(stock, x)), x)
    ours = outcome(lambda x: exact(call(mx, x)), x)
    assert ours is expected if isinstance(expected, type) else np.allclose(ours, expected, atol=1e-2)
