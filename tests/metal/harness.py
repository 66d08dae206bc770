"""Shared by the tests of Metal kernels."""

import importlib.util
from contextlib import ExitStack, contextmanager
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal, rounded

from backend_cuda.metal import strides
from backend_cuda.runtime import jit

nvrtc_build = jit.build
_WAYS = ["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-sm75"))]
runs_kernels = [pytest.mark.parametrize("kernels", _WAYS, indirect=True), pytest.mark.usefixtures("metal")]
"""A module's ``pytestmark``."""


def _view(array):
    return np.array(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array, copy=False)


def _strides(array):
    return [step // array.itemsize for step in _view(array).strides]


def _as_stored(array):
    """Return the memory from the array's first element to its last."""
    size = 1 + sum((length - 1) * step for length, step in zip(array.shape, _strides(array), strict=True))
    return mx.array(np.lib.stride_tricks.as_strided(_view(array), (size * (array.size > 0),), (array.itemsize,)))


@contextmanager
def emulating_metal():
    """Inside the emulator: pass views as they are stored, and have NVRTC compile each kernel too, for sm_75."""
    build, launch = jit.build, mx.fast.precompiled_cuda_kernel

    def build_both(label, source, arch, ptx=False):
        nvrtc_build(label, source, 75)
        return build(label, source, arch, ptx)

    def launch_views(*, inputs, **arguments):
        return launch(inputs=inputs if arguments["ensure_row_contiguous"] else [*map(_as_stored, inputs)], **arguments)

    def strides_of(arrays, stream):
        return mx.array([step for array in arrays for step in _strides(array)], mx.int64)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(jit, "build", build_both))
        stack.enter_context(mock.patch.object(mx.fast, "precompiled_cuda_kernel", launch_views))
        stack.enter_context(mock.patch.object(strides, "strides_of", strides_of))
        yield


@contextmanager
def on_a_mac():
    """Make packages take the paths that they keep for Metal."""
    gpu = mx.default_device()
    with mock.patch.object(mx.metal, "is_available", lambda: True), mock.patch.object(mx, "gpu", gpu):
        yield


def on_cpu(function):
    """Return ``function()`` as stock MLX computes it on the CPU."""
    with mx.stream(mx.cpu):
        result = function()
    mx.eval(result)
    return result


def private_copy(name):
    """Run a module again, leaving the imported one as it is."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        spec = None
    if not spec:
        pytest.skip(f"this version has no {name}")
    importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    with on_a_mac():
        exec(compile(spec.loader.get_source(name), spec.origin, "exec"), vars(module))
    return module


def run(source, inputs, outputs, grid, threadgroup=None, *, header="", template=None, init_value=None, **options):
    """Run ``source``. ``inputs`` maps names to values, and ``outputs`` maps names to a shape and a dtype."""
    kernel = mx.fast.metal_kernel("test", list(inputs), list(outputs), source, header, **options)
    shapes, dtypes = zip(*outputs.values(), strict=True)
    return kernel(
        inputs=[mx.array(each) if isinstance(each, np.ndarray) else each for each in inputs.values()],
        output_shapes=shapes,
        output_dtypes=dtypes,
        grid=(*grid, 1, 1)[:3],
        threadgroup=(*(threadgroup or grid), 1, 1)[:3],
        template=template,
        init_value=init_value,
    )


def randoms(*shapes, dtype=mx.bfloat16, scale=1):
    return [rounded(exact(normal(shape, dtype, seed)) * scale, dtype) for seed, shape in enumerate(shapes)]


def floats(arrays):
    return [each.astype(mx.float32) for each in arrays]


def assert_close(got, expected, tolerance=1e-4):
    """Compare arrays, or lists of them, relative to the size of each expected one."""
    if isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, tolerance)
        return
    expected = exact(expected) if isinstance(expected, mx.array) else np.asarray(expected)
    assert got.shape == expected.shape
    assert np.linalg.norm(exact(got) - expected) <= tolerance * np.linalg.norm(expected)
