"""A decode step, traced and built."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import launches
from backend_cuda.compiler.frontend import kv_axis
from backend_cuda.compiler.ir.graph import Node, Op, Runner, Unsupported, walk
from backend_cuda.engine.trees import Arguments, FlatFunction
from backend_cuda.kv import contexts as kv_contexts
from backend_cuda.kv.contexts import Contexts
from backend_cuda.kv.sessions import Session
from backend_cuda.kv.trace_step import trace_step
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

    def __init__(
        self, function: FlatFunction, session: Session, contexts: Contexts, numbers: int, gpu: Gpu | None
    ) -> None:
        self._traced = traced = trace_step(function, session, contexts, numbers)
        self.tree, self._gpu = function.result_tree, gpu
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
        self._used_contexts = [i for i, role in enumerate(contexts.roles) if role and i in slots]
        self._anchor = min(self._grown.values(), default=min(self._used_contexts, default=0))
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

    def run(
        self, session: Session, contexts: Contexts, arrays: list[mx.array], integers: list[int], arguments: Arguments
    ) -> Any:
        runner = self.runner(session.capacities + contexts.capacities)
        session.prepare()
        buffers = contexts.buffers(arrays, self._used_contexts, self._anchor) if self._used_contexts else arrays
        inputs = session.arrays + buffers
        pick = (runner(inputs, integers) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        grown = {i: contexts.grown(i, buffers[i]) for i in self._grown.values()}
        if self._used_contexts:
            kept = [grown.get(i, arrays[i]) for i in self._used_contexts]
            kv_contexts.keep(
                grown.get(self._anchor, arrays[self._anchor]), kept, [buffers[i] for i in self._used_contexts]
            )
        results = []
        for index, argument, cuts in self._results:
            if argument is not None:
                results.append(grown[argument])
                continue
            result = pick(index)
            for axis, slot in cuts:
                result = kv_contexts.first_rows(result, axis, integers[slot])
            results.append(result if cuts else session.unpadded(turns.lazy_view(result)))
        return arguments.finish(self.tree, results)
