"""Launch a program: one node in MLX's graph for each step."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from backend_cuda.experts import store
from backend_cuda.ops.rows import copy_rows
from backend_cuda.runtime import addresses
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step.chain.body import THREADS
from backend_cuda.step.chain.program import LINE, Program
from backend_cuda.step.graph import Node


class Chain:
    """A graph, compiled."""

    _last: mx.array | None = None

    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        self.program = program = Program(outputs, gpu)
        self._kernel = Kernel("step", program.source, gpu)
        self._locate([mx.contiguous(node.attrs["array"]) for node in program.weights])
        self._integer_slots = [node.attrs["slot"] for node in program.integers]
        self._shapes = [(program.scratch_bytes,), *(node.shape for node in program.fresh)]
        self._dtypes = [mx.uint8, *(node.dtype for node in program.fresh)]
        numbers = iter(range(1, len(self._shapes)))
        self._picks = [
            len(self._shapes) + node.inputs[0].attrs["slot"] if node.op == "cache_write" else next(numbers)
            for node in outputs
        ]

    def __del__(self) -> None:
        """MLX does not know that the last step reads the weights, and might free them."""
        if self._last is not None and mx:
            mx.eval(self._last)

    def _locate(self, weights: list[mx.array]) -> None:
        """Write the weights' addresses into the table, first copying those that are not on 16-byte boundaries."""
        gpu = self._kernel.gpu
        mx.eval(weights)
        found = addresses.Addresses(weights, gpu)
        if any(address % 16 for address in found.values):
            return self._locate(
                [copy_rows(x, gpu) if at % 16 else x for x, at in zip(weights, found.values, strict=True)]
            )
        table = copy_rows(mx.array(self.program.table(found.values)), gpu)  # Out of managed memory.
        mx.eval(table)
        self._table, self._weights = table, found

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
        if not self._weights.hold():
            self._locate(list(self._weights.arrays))
        counters = mx.zeros(program.counter_bytes // 4, mx.uint32)
        outputs = self._kernel(
            [self._table, counters, *map(arrays.__getitem__, program.slots)],
            self._shapes,
            self._dtypes,
            [*map(integers.__getitem__, self._integer_slots), int(timed)],
            blocks=(program.blocks,),
            threads=THREADS,
            shared=program.shared_bytes,
        )
        # The kernel writes into KV caches, which MLX does not know. Queueing it now puts every later reader after it.
        if program.pools:
            with store.turn() as results:
                results.append(outputs[0])
        else:
            mx.async_eval(outputs[0])
        self._last = outputs[0]
        return counters, outputs
