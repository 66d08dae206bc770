"""One kind of call: traced, built, and checked against the code that it replaces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.runtime.probe import Gpu
from backend_cuda.step import caches, reference
from backend_cuda.step.graph import Node, Runner, Unsupported, walk
from backend_cuda.step.observer import Observer
from backend_cuda.step.stand_ins import trace_step
from backend_cuda.step.trees import Tree, flatten, unflatten

TOLERANCE, HALF_TOLERANCE = 0.02, 0.3
"""The distance from the real step that a program's first results may have, as a share of their length.

In half precision, rounding alone sends some tokens to other experts.
"""
_TINY = 1e-30


class Program:
    """``function`` takes the arguments that ``tree`` describes, and ``observer`` has watched its real call."""

    def __init__(
        self,
        function: Callable[..., Any],
        observer: Observer,
        tree: Tree,
        session: caches.Session,
        arrays: list[mx.array],
        gpu: Gpu | None,
    ) -> None:
        outputs, results, self.tree = _trace(function, observer, tree, session, arrays)
        self.outputs = list(dict.fromkeys(node for node in outputs if node.op != "input"))
        """What the runner computes: each node once, and no input."""
        self.runner = _build(self.outputs, gpu)
        places = {node: i for i, node in enumerate(self.outputs)}
        picks = [places[node] if node in places else len(places) + node.attrs["slot"] for node in outputs]
        self._state, self._results = picks[: len(picks) - results], picks[len(picks) - results :]
        self._fresh = [i for i, node in enumerate(self.outputs) if node.op != "cache_write"]

    def run(self, session: caches.Session, arrays: list[mx.array], cache: Any) -> Any:
        session.prepare()
        inputs = session.arrays + arrays
        pick = (self.runner(inputs, session.integers()) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        results = (session.unpadded(pick(i).__copy__()) for i in self._results)  # The caller may change them in place.
        return unflatten(self.tree, results, cache)

    def agrees(self, ours: Any, real: Any) -> bool:
        """Say whether a result is the real step's, but for rounding."""
        got, wanted = list[mx.array](), list[mx.array]()
        if flatten(ours, got, []) != flatten(real, wanted, []):
            return False
        if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
            return False
        is_half = any(node.dtype in (mx.float16, mx.bfloat16) for node in walk(self.outputs))
        return distance(got, wanted) <= (HALF_TOLERANCE if is_half else TOLERANCE)


def distance(got: Sequence[mx.array], wanted: Sequence[mx.array]) -> float:
    """Return how far apart the floats are, all taken as one vector. Integers are choices, which a tie can change."""
    pairs = [pair for pair in zip(got, wanted, strict=True) if mx.issubdtype(pair[0].dtype, mx.floating)]
    if not pairs:
        return 0.0
    a, b = (mx.concatenate([x.astype(mx.float32).flatten() for x in side]) for side in zip(*pairs, strict=True))
    finite = mx.isfinite(a), mx.isfinite(b)
    a, b = (mx.where(finite[0] & finite[1], each, 0) for each in (a, b))
    largest = mx.maximum(mx.abs(b).max(), _TINY)  # Squares of the values themselves could overflow.
    error, length = (mx.square(each / largest).sum() for each in (a - b, b))
    unmatched = (finite[0] != finite[1]).sum() / mx.maximum((finite[0] | finite[1]).sum(), 1)
    return float(mx.maximum(mx.sqrt(error / mx.maximum(length, 1)), unmatched).item())


def _build(outputs: list[Node], gpu: Gpu | None) -> Runner:
    if gpu is None:
        return reference.build(outputs)
    from backend_cuda.step import chain

    return chain.build(outputs, gpu)


def _trace(
    function: Callable[..., Any], observer: Observer, tree: Tree, session: caches.Session, arrays: list[mx.array]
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
    if [node.attrs["slot"] if node.op == "input" else -1 for node in after] != session.slots(len(arrays)):
        raise Unsupported("the step changes its arguments")
    if any(node.op == "cache_write" for node in outputs[len(outputs) - len(results) :]):
        raise Unsupported("a result as long as a cache")
    return outputs, len(results), trees[0]
