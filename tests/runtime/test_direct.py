"""The scratch buffer of kernels that are launched through the driver."""

from itertools import combinations

import mlx.core as mx
import numpy as np
import pytest

from backend_cuda.runtime import direct, jit
from backend_cuda.runtime.launch import KernelCall, Placeholder


@pytest.mark.parametrize("seed", range(5))
def test_arrays_that_live_together_lie_apart(seed):
    rng, calls = np.random.default_rng(seed), []
    arrays = [Placeholder((8,), mx.uint8, calls)]
    for _ in range(60):
        inputs = list(rng.choice(arrays[-6:], 2))
        outputs = [Placeholder((int(rng.choice([10, 700])),), mx.float32, calls) for _ in range(rng.integers(1, 3))]
        calls.append(KernelCall(None, inputs, outputs, (), (1,), 1))
        arrays += outputs
    memory, internal = direct.MemoryPlan(calls, [arrays[0], arrays[-1]]), arrays[1:-1]
    uses = {x: [i for i, call in enumerate(calls) if x in (*call.inputs, *call.outputs)] for x in internal}
    starts = {x: memory.places[x][1] for x in internal}
    for earlier, later in combinations(internal, 2):
        if uses[later][0] <= uses[earlier][-1]:
            assert starts[earlier] + earlier.nbytes <= starts[later] or starts[later] + later.nbytes <= starts[earlier]
    assert max(starts[x] + x.nbytes for x in internal) <= memory.scratch_bytes < sum(x.nbytes for x in internal) / 3


def test_each_kernel_of_a_prompt_waits_for_the_one_before():
    """The emulator runs kernels one after another, so it would not notice."""
    names = "attention/attention attention/merge_splits delta/chunked_delta delta/gated_delta gemm/gemm gemm/gemv"
    for name in (*names.split(), "gemm/matmul", "gemm/route", "gemm/split", "gemm/thin"):
        assert "follow_earlier_kernels();" in jit.expand(f'#include "{name}.cu"'), name
