"""Launch a megakernel: one node in MLX's graph for each step."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from backend_cuda.compiler import timeline, weights
from backend_cuda.compiler.codegen.body import THREADS
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel import source, workspace
from backend_cuda.compiler.megakernel.assembly import Assembly
from backend_cuda.compiler.megakernel.table import CACHE_LINE
from backend_cuda.runtime import addresses, memory, turns
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu

_LOW_BITS = 31  # See ``address`` in phase.cuh.
_kernels = WeakValueDictionary[tuple[str, Gpu], Kernel]()
"""The launches of a program's layers mostly have one source, and so share one image."""


def _kernel(text: str, gpu: Gpu) -> Kernel:
    return _kernels.setdefault((text, gpu), Kernel("step", text, gpu))


class Megakernel:
    """A graph, compiled. A KV buffer may have another capacity than in the graph if only attention reads along it."""

    _last: mx.array | None = None

    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        self.assembly = Assembly(outputs, gpu)
        self.kernel, self._workspace = _kernel(self.assembly.source, gpu), workspace.shared()
        self._rows = weights.lay_out([(x.attrs["array"], "transposed" in x.attrs) for x in self.assembly.weights], gpu)
        self._locate_weights()
        fresh = self.assembly.parameters.fresh
        self._shapes = [(CACHE_LINE,), *(node.shape for node in fresh)]  # The first only stands for the launch.
        self._dtypes = [mx.uint8, *(node.dtype for node in fresh)]
        # Where each output is among the kernel's outputs and, after those, the caller's arrays.
        numbers = iter(range(1, len(self._shapes)))
        self._picks = [
            len(self._shapes) + node.inputs[0].attrs["slot"] if node.op == Op.CACHE_WRITE else next(numbers)
            for node in outputs
        ]

    def __del__(self) -> None:
        """MLX does not know that the last step reads the weights, and might free them."""
        if self._last is not None and mx:
            mx.eval(self._last)

    def __call__(self, arrays: Sequence[mx.array], integers: Sequence[int], queue: bool = True) -> list[mx.array]:
        """MLX does not know that the kernel writes into KV caches. Queueing it now puts later readers after it.

        A launch that is not queued must run before the GPU's next megakernel: have that one read its output.
        """
        if timeline.is_recording():
            outputs = self._launch_timed(arrays, integers)
        else:
            outputs = self._launch(self.kernel, arrays, integers, queue)
        candidates = [*outputs, *arrays]
        return [candidates[pick] for pick in self._picks]

    def _locate_weights(self) -> None:
        """Write the weights' addresses into a new table."""
        found = addresses.Addresses([rows.array for rows in self._rows], self.kernel.gpu)
        words = self.assembly.table.words(dict(zip(self.assembly.weights, found.values, strict=True)))
        table = memory.OnGpu(words.nbytes, 0, "the step's arguments")
        table.write(words)
        self._table, self._weights = table, found

    def _capacities(self, arrays: Sequence[mx.array]) -> list[int]:
        capacities = []
        for nominal, slot in self.assembly.parameters.capacities.items():
            rows = arrays[slot].shape[2]
            if rows != nominal and nominal in self.assembly.fixed_capacities:
                raise ValueError(f"[step] This kernel reads all {nominal} rows of a KV buffer, which has {rows}.")
            capacities.append(rows)
        return capacities

    def _launch(
        self, kernel: Kernel, arrays: Sequence[mx.array], integers: Sequence[int], queue: bool
    ) -> list[mx.array]:
        parameters, table = self.assembly.parameters, self.assembly.table
        inputs = [arrays[slot] for slot in parameters.array_slots]
        numbers = [integers[slot] for slot in parameters.integer_slots] + self._capacities(arrays)
        if not self._weights.hold():
            self._locate_weights()
        with self._workspace.turn(table.counter_bytes, table.scratch_bytes) as turn:
            halves = []
            for address in (self._table.address, turn.counters, turn.scratch, turn.used):
                high, low = divmod(address, 1 << _LOW_BITS)
                halves += [low, high]
            outputs = kernel(
                inputs,
                self._shapes,
                self._dtypes,
                [*halves, turn.used_bytes, *numbers],
                blocks=(table.blocks,),
                threads=THREADS,
                shared=self.assembly.shared_bytes,
            )
            if queue:
                turn.queued.append(outputs[0])
        self._last = outputs[0]
        return outputs

    @cached_property
    def _timed_kernel(self) -> Kernel:
        return _kernel(source.timed(self.assembly.source), self.kernel.gpu)

    def _launch_timed(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> list[mx.array]:
        """The kernel leaves a phase's times on the line of its counter."""
        tasks = self.assembly.tasks
        with turns.turn.lock:  # The next launch clears them.
            outputs = self._launch(self._timed_kernel, arrays, integers, queue=True)
            mx.eval(outputs)
            words = self._workspace.used.head(len(tasks) * CACHE_LINE // 8)
        lines = np.array(words, np.uint64).reshape(len(tasks), -1)
        timeline.add_megakernel(tasks, lines[:, 1:4])
        return outputs
