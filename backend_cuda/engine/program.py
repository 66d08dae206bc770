"""A decode step, traced and built."""

from typing import Any

import mlx.core as mx

from backend_cuda.compiler import launches
from backend_cuda.compiler.frontend import kv_axis
from backend_cuda.compiler.ir.graph import Op, Runner, Unsupported
from backend_cuda.engine.trees import FlatFunction, unflatten
from backend_cuda.kv.sessions import Session
from backend_cuda.kv.trace_step import sized, trace_step
from backend_cuda.runtime import turns
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.probe import Gpu

NOMINAL_CAPACITY = 1 << 20
"""The rows that a kernel is generated for, if it takes its buffers' real capacity as data."""


class StepProgram:
    """One trace serves every length of context.

    So does one kernel, unless the step computes along its caches outside attention, as latent attention does. The
    buffers' capacity then sizes its phases, and it is generated again at each doubling.
    """

    def __init__(self, function: FlatFunction, session: Session, arrays: list[mx.array], gpu: Gpu | None) -> None:
        outputs = function.without_arguments(trace_step(function, session, arrays), session.slots(len(arrays)))
        self.tree, self._gpu = function.result_tree, gpu
        self.outputs = list(dict.fromkeys(node for node in outputs if node.op != Op.INPUT))
        """What a runner computes: each node once, and no input."""
        numbers = {node: i for i, node in enumerate(self.outputs)}
        picks = [numbers[node] if node in numbers else len(numbers) + node.attrs["slot"] for node in outputs]
        first_result = len(picks) - function.result_count
        if any(node.op == Op.CACHE_WRITE for node in outputs[first_result:]):
            raise Unsupported("a result as long as a cache")
        self._state, self._results = picks[:first_result], picks[first_result:]
        self._fresh = [i for i, node in enumerate(self.outputs) if node.op != Op.CACHE_WRITE]
        self._takes_any_capacity = gpu is not None and kv_axis.only_attention_reduces(self.outputs)
        self._runners: dict[tuple[int, ...], Runner | str] = {}
        self.runner(session)

    def runner(self, session: Session) -> Runner:
        """Return what runs the graph on the session's buffers. Raises ``Unsupported`` if it cannot be built."""
        capacities = session.capacities
        if self._takes_any_capacity and max(capacities, default=0) <= NOMINAL_CAPACITY:
            capacities = tuple(range(NOMINAL_CAPACITY, NOMINAL_CAPACITY + len(capacities)))
        if capacities not in self._runners:
            if self._runners and self._gpu:
                count("step", "rebuilds")
            try:
                self._runners[capacities] = launches.build(sized(self.outputs, capacities), self._gpu)
            except Unsupported as reason:
                self._runners[capacities] = str(reason)
        runner = self._runners[capacities]
        if isinstance(runner, str):
            raise Unsupported(runner)
        return runner

    def run(self, session: Session, arrays: list[mx.array], cache: Any) -> Any:
        runner = self.runner(session)
        session.prepare()
        inputs = session.arrays + arrays
        pick = (runner(inputs, session.integers()) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        results = (session.unpadded(turns.lazy_view(pick(i))) for i in self._results)
        return unflatten(self.tree, results, cache)
