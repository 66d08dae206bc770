"""Launch a program: one node in MLX's graph for each step."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from backend_cuda.ops.rows import copy_rows
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step.chain.body import THREADS
from backend_cuda.step.chain.prepare import prepare
from backend_cuda.step.chain.program import LINE, Program, parameters
from backend_cuda.step.chain.schedule import Schedule
from backend_cuda.step.graph import Node


class Chain:
    """A graph, compiled. Every weight is passed at each launch, because reading one on the host moves it."""

    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        schedule = Schedule(prepare(outputs, gpu))
        self.program = program = Program(schedule, gpu)
        self._kernel = Kernel("step", program.source, gpu)
        self._weights = _aligned([node.attrs["array"] for node in program.weights], gpu)
        self._table = copy_rows(mx.array(program.table), gpu)  # Out of managed memory.
        self._slots = [node.attrs["slot"] for node in program.inputs]
        self._integer_slots = [node.attrs["slot"] for node in program.integers]
        fresh = [node for node in outputs if node.op != "cache_write"]
        self._shapes = [(program.scratch_bytes,), *(node.shape for node in fresh)]
        self._dtypes = [mx.uint8, *(node.dtype for node in fresh)]
        numbers = iter(range(1, len(self._shapes)))
        self._picks = [
            len(self._shapes) + node.inputs[0].attrs["slot"] if node.op == "cache_write" else next(numbers)
            for node in outputs
        ]

    def __call__(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> list[mx.array]:
        return list(map([*self._launch(arrays, integers, timed=False)[1], *arrays].__getitem__, self._picks))

    def finish_times(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> np.ndarray:
        """Run one step, and return when each phase finished, in nanoseconds of the GPU's clock."""
        counters, outputs = self._launch(arrays, integers, timed=True)
        mx.eval(outputs)
        return np.array(counters).view(np.int64)[1 :: LINE // 8][: len(self.program.placed)]

    def _launch(
        self, arrays: Sequence[mx.array], integers: Sequence[int], timed: bool
    ) -> tuple[mx.array, list[mx.array]]:
        program = self.program
        counters = mx.zeros(program.counter_bytes // 4, mx.uint32)
        outputs = self._kernel(
            [self._table, counters, *self._weights, *map(arrays.__getitem__, self._slots)],
            self._shapes,
            self._dtypes,
            [*map(integers.__getitem__, self._integer_slots), int(timed)],
            blocks=(program.blocks,),
            threads=THREADS,
            shared=program.shared_bytes,
        )
        # The kernel writes into KV caches, which MLX does not know. Queueing it now puts every later reader after it.
        mx.async_eval(outputs[0])
        return counters, outputs


def _aligned(arrays: list[mx.array], gpu: Gpu) -> list[mx.array]:
    """Return the arrays contiguous and on 16-byte boundaries, copying only those that are not."""
    arrays, count = [mx.contiguous(each) for each in arrays], len(arrays)
    source = f"""#include "ptx.cuh"
extern "C" __global__ void KERNEL({parameters(count + 1)}) {{
  bool* askew = global_pointer<bool>(parameter(first, {count}));
  for (u32 i = threadIdx.x; i < {count}; i += {THREADS}) askew[i] = parameter(first, i) % 16;
}}"""
    if arrays:
        [askew] = Kernel("alignment", source, gpu)(arrays, [(count,)], [mx.bool_], blocks=(1,), threads=THREADS)
        arrays = [
            copy_rows(each, gpu) if is_askew else each for each, is_askew in zip(arrays, askew.tolist(), strict=True)
        ]
    mx.eval(arrays)
    return arrays
