"""A custom kernel is a launch of its own in a compiled step."""

import mlx.core as mx
import numpy as np
import pytest
from metal.harness import runs_kernels
from oracle import exact

import backend_cuda

pytestmark = [*runs_kernels, pytest.mark.usefixtures("uncompiled")]

BODY = "scaled[i] = x[i] * factor; positive[i] = x[i] > T(0);"


def check(kernel):
    def step(x):
        scaled, positive = kernel(
            inputs=[x - 2, 3.0],
            template=[("T", x.dtype)],
            grid=(x.size, 1, 1),
            threadgroup=(x.size, 1, 1),
            output_shapes=[x.shape, x.shape],
            output_dtypes=[x.dtype, mx.int32],
        )
        return scaled + 10 * positive

    compiled = backend_cuda.compile_step(step)
    for start in range(3):
        x = np.arange(start, start + 8, dtype=np.float32)
        np.testing.assert_array_equal(exact(compiled(mx.array(x))), 3 * (x - 2) + 10 * (x > 2))
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 3, "launch: split": 3}


def test_a_metal_kernel_with_two_results():
    source = "uint i = thread_position_in_grid.x;" + BODY
    check(mx.fast.metal_kernel("split", ["x", "factor"], ["scaled", "positive"], source))


def test_a_cuda_kernel_with_two_results(kernels):
    if kernels == "emulated":
        pytest.skip("MLX compiles this kernel itself")
    source = "int i = threadIdx.x; float factor = scalar[0];" + BODY
    check(mx.fast.cuda_kernel("split", ["x", "scalar"], ["scaled", "positive"], source))
