"""One kind of call: traced and built."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import Node, Op, Runner, Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.trees import Tree, flatten, unflatten
from backend_cuda.kv import sessions
from backend_cuda.kv.proxies import trace_step
from backend_cuda.runtime.probe import Gpu


class Program:
    """``function`` takes the arguments that ``tree`` describes, and ``observer`` has watched its real call."""

    def __init__(
        self,
        function: Callable[..., Any],
        observer: Observer,
        tree: Tree,
        session: sessions.Session,
        arrays: list[mx.array],
        gpu: Gpu | None,
    ) -> None:
        outputs, results, self.tree = _trace(function, observer, tree, session, arrays)
        self.outputs = list(dict.fromkeys(node for node in outputs if node.op != Op.INPUT))
        """What the runner computes: each node once, and no input."""
        self.runner = _build(self.outputs, gpu)
        places = {node: i for i, node in enumerate(self.outputs)}
        picks = [places[node] if node in places else len(places) + node.attrs["slot"] for node in outputs]
        self._state, self._results = picks[: len(picks) - results], picks[len(picks) - results :]
        self._fresh = [i for i, node in enumerate(self.outputs) if node.op != Op.CACHE_WRITE]

    def run(self, session: sessions.Session, arrays: list[mx.array], cache: Any) -> Any:
        session.prepare()
        inputs = session.arrays + arrays
        pick = (self.runner(inputs, session.integers()) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        results = (session.unpadded(pick(i).__copy__()) for i in self._results)  # The caller may change them in place.
        return unflatten(self.tree, results, cache)


def _build(outputs: list[Node], gpu: Gpu | None) -> Runner:
    if gpu is None:
        return reference.build(outputs)
    from backend_cuda.compiler import megakernel

    return megakernel.build(outputs, gpu)


def _trace(
    function: Callable[..., Any], observer: Observer, tree: Tree, session: sessions.Session, arrays: list[mx.array]
) -> tuple[list[Node], int, Tree]:
    """Return the graph, how many of its outputs are results, and the tree that those form."""
    results: list[mx.array] = []
    trees = []

    def flat(stand_ins: list[Any], inputs: list[mx.array]) -> list[mx.array]:
        layers = list(map(id, stand_ins))
        args, kwargs = unflatten(tree, iter(inputs), stand_ins)
        trees.append(flatten(observer.traced_call(partial(function, *args, **kwargs)), results, []))
        after: list[mx.array] = []
        if flatten((args, kwargs), after, []) != tree or list(map(id, stand_ins)) != layers:
            raise Unsupported("the step changes its arguments")
        return results + after

    outputs = trace_step(flat, session, arrays)
    outputs, after = outputs[: len(outputs) - len(arrays)], outputs[len(outputs) - len(arrays) :]
    if [node.attrs["slot"] if node.op == Op.INPUT else -1 for node in after] != session.slots(len(arrays)):
        raise Unsupported("the step changes its arguments")
    if any(node.op == Op.CACHE_WRITE for node in outputs[len(outputs) - len(results) :]):
        raise Unsupported("a result as long as a cache")
    return outputs, len(results), trees[0]
