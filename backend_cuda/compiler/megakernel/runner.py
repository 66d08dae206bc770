"""Launch a program: one node in MLX's graph for each step."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from backend_cuda.compiler import weights
from backend_cuda.compiler.codegen.body import THREADS
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel import workspace
from backend_cuda.compiler.megakernel.assembly import LINE, Assembly
from backend_cuda.runtime import addresses, memory
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu

_LOW_BITS = 31


class Megakernel:
    """A graph, compiled."""

    _last: mx.array | None = None

    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        self.program = program = Assembly(outputs, gpu)
        self._kernel, self._workspace = Kernel("step", program.source, gpu), workspace.shared()
        self._rows = weights.lay_out([(x.attrs["array"], "transposed" in x.attrs) for x in program.weights], gpu)
        self._locate()
        self._integer_slots = [node.attrs["slot"] for node in program.integers]
        self._shapes = [(LINE,), *(node.shape for node in program.fresh)]  # The first only stands for the launch.
        self._dtypes = [mx.uint8, *(node.dtype for node in program.fresh)]
        numbers = iter(range(1, len(self._shapes)))
        self._picks = [
            len(self._shapes) + node.inputs[0].attrs["slot"] if node.op == Op.CACHE_WRITE else next(numbers)
            for node in outputs
        ]

    def __del__(self) -> None:
        """MLX does not know that the last step reads the weights, and might free them."""
        if self._last is not None and mx:
            mx.eval(self._last)

    def _locate(self) -> None:
        """Write the weights' addresses into a new table."""
        found = addresses.Addresses([rows.array for rows in self._rows], self._kernel.gpu)
        entries = self.program.table(found.values)
        table = memory.OnGpu(entries.nbytes, 0, "the step's arguments")
        table.write(entries)
        self._table, self._weights = table, found

    def __call__(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> list[mx.array]:
        return list(map([*self._launch(arrays, integers, timed=False), *arrays].__getitem__, self._picks))

    def finish_times(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> np.ndarray:
        """Run one step, and return when each phase finished, in nanoseconds of the GPU's clock."""
        mx.eval(self._launch(arrays, integers, timed=True))
        return np.array(self._workspace.counters[1].head(len(self.program.placed) * LINE // 8)[1 :: LINE // 8])

    def _launch(self, arrays: Sequence[mx.array], integers: Sequence[int], timed: bool) -> list[mx.array]:
        """MLX does not know that the kernel writes into KV caches. Queueing it now puts later readers after it."""
        program = self.program
        if not self._weights.hold():
            self._locate()
        with self._workspace.turn(program.counter_bytes, program.scratch_bytes) as (own, used_bytes, queued):
            halves = [half for at in (self._table.address, *own) for half in divmod(at, 1 << _LOW_BITS)[::-1]]
            outputs = self._kernel(
                list(map(arrays.__getitem__, program.slots)),
                self._shapes,
                self._dtypes,
                [*halves, used_bytes, *map(integers.__getitem__, self._integer_slots), int(timed)],
                blocks=(program.blocks,),
                threads=THREADS,
                shared=program.shared_bytes,
            )
            queued.append(outputs[0])
        self._last = outputs[0]
        return outputs
