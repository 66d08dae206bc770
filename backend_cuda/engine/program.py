"""A decode step, traced and built."""

from collections.abc import Sequence
from typing import Any

from backend_cuda.compiler import launches
from backend_cuda.compiler.frontend import kv_axis
from backend_cuda.compiler.ir.graph import Node, Op, Runner, Unsupported, walk
from backend_cuda.engine.trees import Arguments, FlatFunction
from backend_cuda.kv.contexts import Contexts, first_rows
from backend_cuda.kv.sessions import Session
from backend_cuda.kv.trace_step import trace_step
from backend_cuda.runtime import stock, turns
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.probe import Gpu

NOMINAL_CAPACITY = 1 << 20
"""The rows that a kernel is generated for, if it takes its buffers' real capacity as data."""


class StepProgram:
    """One trace serves every length of context.

    So does one kernel, unless the step computes along its caches outside attention, as latent attention does. The
    buffers' capacity then sizes its phases, and it is generated again at each doubling.
    """

    def __init__(
        self, function: FlatFunction, session: Session, contexts: Contexts, numbers: int, gpu: Gpu | None
    ) -> None:
        self._traced = traced = trace_step(function, session, contexts, numbers)
        self.results, self._gpu = function.results, gpu
        first_argument = traced.first_argument
        self._grown = {node: node.inputs[0].attrs["slot"] - first_argument for node in traced.appends}
        """The number of the argument that each of these writes appends to."""
        results = [self._as_stored(node) for node in traced.results]
        nodes = (*traced.state, *traced.appends, *results)
        self.outputs = list(dict.fromkeys(node for node in nodes if node.op != Op.INPUT))
        """What a runner computes: each node once, and no input."""
        self._state = list(map(self._pick, traced.state))
        self._results = [(self._pick(node), self._grown.get(node), traced.cuts(node)) for node in results]
        self._fresh = [i for i, node in enumerate(self.outputs) if node.op != Op.CACHE_WRITE]
        slots = {node.attrs["slot"] - first_argument for node in walk(nodes) if node.op == Op.INPUT}
        self._used_contexts = [i for i in contexts.each if i in slots]
        self._any_capacity = kv_axis.read_only_by_attention(self.outputs) if gpu else set()
        self._runners: dict[tuple[int, ...], Runner | str] = {}
        self.runner(session.capacities + contexts.capacities)

    def _as_stored(self, result: Node) -> Node:
        """An argument that has grown is a view of its buffer, which the host makes."""
        source = result.inputs[0] if result.op == Op.RESHAPE else result
        if source in self._grown and result.shape == self._traced.grown_shapes[self._grown[source]]:
            return source
        if result.op == Op.CACHE_WRITE:
            raise Unsupported("a result as long as a cache")
        return result

    def _pick(self, node: Node) -> int:
        """Return where a node's array is among a runner's outputs and, after those, its inputs."""
        return len(self.outputs) + node.attrs["slot"] if node.op == Op.INPUT else self.outputs.index(node)

    def runner(self, capacities: Sequence[int]) -> Runner:
        """Return what runs the graph on buffers of these capacities. Raises ``Unsupported`` if it cannot be built."""
        key = tuple(
            NOMINAL_CAPACITY + i if size in self._any_capacity and rows <= NOMINAL_CAPACITY else rows
            for i, (size, rows) in enumerate(zip(self._traced.sizes, capacities, strict=True))
        )
        if key not in self._runners:
            if self._runners and self._gpu:
                count("step", "rebuilds")
            try:
                self._runners[key] = launches.build(self._traced.sized(self.outputs, key), self._gpu)
            except Unsupported as reason:
                self._runners[key] = str(reason)
        runner = self._runners[key]
        if isinstance(runner, str):
            raise Unsupported(runner)
        return runner

    def run(self, session: Session, contexts: Contexts, integers: list[int], arguments: Arguments) -> Any:
        runner = self.runner(session.capacities + contexts.capacities)
        session.prepare()
        inputs = [*session.arrays, *(contexts.inputs(self._used_contexts) if contexts.each else contexts.arrays)]
        pick = (runner(inputs, integers) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        grown = contexts.advance(self._grown.values()) if contexts.each else []
        results = []
        for index, argument, cuts in self._results:
            if argument is not None:
                results.append(grown[argument])
            elif cuts:
                result = pick(index)
                for axis, slot in cuts:
                    result = stock.getitem(result, first_rows(axis, integers[slot]))
                results.append(result)
            else:
                results.append(session.unpadded(turns.lazy_view(pick(index))))
        return arguments.finish(self.results, results, integers, session.tokens)
