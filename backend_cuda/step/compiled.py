"""Decide, at each call of a step, whether to replay a program, to build one, or to run op by op."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.runtime import backend, device, pacing
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming
from backend_cuda.step import caches, reference
from backend_cuda.step.graph import MOST_TOKENS, Node, Runner, Unsupported
from backend_cuda.step.guard import Guard
from backend_cuda.step.stand_ins import trace_step

SWITCH = "EDGE0_STEP"
MOST_ROWS = 64
"""Sequences times tokens, in one step."""
WARM_UP = 2
"""Calls of one kind that run op by op before it is compiled."""
BATCH_WARM_UP = 16
"""The same for several sequences or tokens, whose number may soon change."""
MOST_PROGRAMS = 64

Function = Callable[..., Any]

_GAP = 16  # A kind of call that has not come for this many calls starts its warm-up again.
_PAID_OFF = 256  # Replays that are worth a build.
_MOST_PATIENCE = 512
_ATTRIBUTE = "_edge0_steps"


class _Inside(threading.local):
    step = False


_inside = _Inside()


class Form(NamedTuple):
    """The tokens that a call adds to each sequence, and whether the sequences are known not to affect each other."""

    tokens: int
    independent: bool


_ONE = Form(1, False)


class Program:
    """One kind of call, traced and built."""

    def __init__(self, outputs: Sequence[Node], results: int, tree: Any, gpu: Gpu | None) -> None:
        self.tree = tree
        self.outputs = list(dict.fromkeys(node for node in outputs if node.op != "input"))
        """What the runner computes: each node once, and no input."""
        self.runner = _build(self.outputs, gpu)
        places = {node: i for i, node in enumerate(self.outputs)}
        picks = [places[node] if node in places else len(places) + node.attrs["slot"] for node in outputs]
        self._state, self._results = picks[: len(picks) - results], picks[len(picks) - results :]
        self._fresh = [i for i, node in enumerate(self.outputs) if node.op != "cache_write"]

    def run(self, session: caches.Session, arrays: list[mx.array]) -> list[mx.array]:
        session.prepare()
        inputs = session.arrays + arrays
        pick = (self.runner(inputs, session.integers()) + inputs).__getitem__
        session.advance(list(map(pick, self._state)), list(map(pick, self._fresh)))
        return [session.unpadded(pick(i).__copy__()) for i in self._results]  # The caller may change them in place.


def _build(outputs: list[Node], gpu: Gpu | None) -> Runner:
    if gpu is None:
        return reference.build(outputs)
    from backend_cuda.step import chain

    return chain.build(outputs, gpu)


class Steps:
    """The programs of one function. They keep neither it nor its roots alive."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.programs = OrderedDict[Any, Program | str]()
        """A program or the reason for having none, by kind of call, least recently used first."""
        self._ignore = ignore
        self._guard: Guard | None = None
        self._sightings: dict[Any, tuple[int, int]] = {}
        self._pure: set[Any] = set()
        self._calls = self._replays = 0
        self._patience, self._excuse = 1, "warm-up"
        self.owner: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self._ignore,)

    def forget(self, *_: Any) -> None:
        """Use no global: a model may die as Python exits, after this module has been emptied."""
        self._guard, self.programs, self._pure, self._sightings = None, type(self.programs)(), set(), {}

    def check(self, roots: Sequence[Any]) -> None:
        """Drop every program, and with them the old weights, if anything behind the roots has changed."""
        if (guard := self._guard) and not guard.holds(roots):
            count("step", "invalidations")
            self._back_off("warm-up")
            self.forget()

    def _back_off(self, excuse: str) -> None:
        self._patience = 1 if self._replays >= _PAID_OFF else min(2 * self._patience, _MOST_PATIENCE)
        self._replays, self._excuse = 0, excuse

    def call(self, function: Function, roots: Sequence[Any], args: Any, kwargs: Any, form: Form = _ONE) -> Any:
        """Return ``function(*args, **kwargs)``."""
        _inside.step = True
        try:
            return self._call(function, roots, args, kwargs, form)
        finally:
            _inside.step = False

    def _call(self, function: Function, roots: Sequence[Any], args: Any, kwargs: Any, form: Form) -> Any:
        arrays: list[mx.array] = []
        lists: list[Any] = []
        try:
            gpu = _target()
            tree = _flatten((args, kwargs), arrays, lists)
            if len(lists) > 1:
                raise Unsupported("several lists of caches")
            cache = lists[0] if lists else []
            session = caches.session_of(cache, form.tokens, form.independent and len(arrays) == 1)
            arrays = list(map(session.padded, arrays))
            self.check(roots)
            key = (tree, session.signature, gpu, *[(x.shape, x.dtype) for x in arrays])
            self._calls += 1
            programs = self.programs
            if (program := programs.get(key)) is not None:
                programs.move_to_end(key)
            elif key in self._pure:
                program = programs[key] = self._compile(function, roots, tree, session, arrays, gpu)
            if isinstance(program, str):
                raise Unsupported(program)
        except Unsupported as reason:
            program = str(reason)
        if isinstance(program, Program):
            count("step", "replays")
            self._replays += 1
            return _unflatten(program.tree, iter(program.run(session, arrays)), cache)
        count("step", f"declined: {program}" if program else self._excuse)
        if program or not self._recurs(key, session):
            return function(*args, **kwargs)
        # Watch one real call before tracing, so that a recorder never sees a traced array.
        guard = self._guard or Guard(roots, self._ignore)
        result = function(*args, **kwargs)
        mx.eval(result, [each.state for each in cache if each is not None])  # Loads the weights in use, and no others.
        if guard.holds(roots):
            self._guard, self._excuse = guard, "warm-up"
            self._pure.add(key)
        else:
            self._back_off("declined: the step changes Python state")
            self.forget()
        return result

    def _recurs(self, key: Any, session: caches.Session) -> bool:
        seen, last = self._sightings.pop(key, (0, 0))
        seen = seen + 1 if self._calls - last <= _GAP else 1
        self._sightings[key] = seen, self._calls
        if len(self._sightings) > _GAP:
            self._sightings.pop(next(iter(self._sightings)), None)
        return seen >= self._patience * (BATCH_WARM_UP if session.sequences * session.tokens > 1 else WARM_UP)

    def _compile(
        self,
        function: Function,
        roots: Sequence[Any],
        tree: Any,
        session: caches.Session,
        arrays: list[mx.array],
        gpu: Gpu | None,
    ) -> Program | str:
        if len(self.programs) >= MOST_PROGRAMS:
            self._pure.discard(self.programs.popitem(last=False)[0])
            self._back_off("warm-up")
        count("step", "traces")
        try:
            traced = _trace(function, tree, session, arrays)
            if not (self._guard and self._guard.holds(roots)):
                raise Unsupported("the step changes Python state")
            return Program(*traced, gpu)
        except Unsupported as reason:
            return str(reason)


def _target() -> Gpu | None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        raise Unsupported(f"{SWITCH} turns it off")
    if transforming():
        raise Unsupported("a call inside mx.compile, mx.grad or another transformation")
    gpu = device.target()
    if gpu is None and backend.active != "cpu":
        raise Unsupported("the default device is not the GPU")
    return gpu


def _trace(
    function: Function, tree: Any, session: caches.Session, arrays: list[mx.array]
) -> tuple[list[Node], int, Any]:
    """Return the graph, how many of its outputs are results, and the tree that those form."""
    results: list[mx.array] = []
    trees = []

    def flat(stand_ins: list[Any], inputs: list[mx.array]) -> list[mx.array]:
        layers = list(map(id, stand_ins))
        args, kwargs = _unflatten(tree, iter(inputs), stand_ins)
        trees.append(_flatten(function(*args, **kwargs), results, []))
        after: list[mx.array] = []
        if _flatten((args, kwargs), after, []) != tree or list(map(id, stand_ins)) != layers:
            raise Unsupported("the step changes its arguments")
        return results + after

    outputs = trace_step(flat, session, arrays)
    outputs, after = outputs[: len(outputs) - len(arrays)], outputs[len(outputs) - len(arrays) :]
    if [node.attrs["slot"] if node.op == "input" else -1 for node in after] != session.slots(len(arrays)):
        raise Unsupported("the step changes its arguments")
    if any(node.op == "cache_write" for node in outputs[len(outputs) - len(results) :]):
        raise Unsupported("a result as long as a cache")
    return outputs, len(results), trees[0]


def _flatten(value: Any, arrays: list[mx.array], lists: list[Any]) -> tuple[Any, ...]:
    """Collect the arrays and the lists of caches in ``value``, and return all the rest of it, hashable."""
    kind = type(value)
    if kind is mx.array:
        arrays.append(value)
        return (kind,)
    if kind in (list, tuple) and caches.is_caches(value):
        lists.append(value)
        return (caches.Session,)
    if kind in (list, tuple):
        return kind, *[_flatten(each, arrays, lists) for each in value]
    if kind is dict:
        return kind, *[(key, _flatten(each, arrays, lists)) for key, each in value.items()]
    if value is None or kind in (bool, int, float, str):
        return kind, value
    raise Unsupported(f"an argument or result of type {kind.__name__}")


def _unflatten(tree: tuple[Any, ...], arrays: Iterator[mx.array], cache: Any) -> Any:
    kind, *parts = tree
    if kind is mx.array:
        return next(arrays)
    if kind is caches.Session:
        return cache
    if kind in (list, tuple):
        return kind(_unflatten(part, arrays, cache) for part in parts)
    return {key: _unflatten(part, arrays, cache) for key, part in parts} if kind is dict else parts[0]


class CompiledStep:
    """What ``backend_cuda.compile_step`` returns. Its other attributes are the function's."""

    def __init__(self, function: Function, watch: Sequence[Any] | None, ignore: Collection[str]) -> None:
        self.__wrapped__, self.steps = function, Steps(ignore)
        self._roots = (function,) if watch is None else tuple(watch)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if backend.active is None or _inside.step:
            return self.__wrapped__(*args, **kwargs)
        return self.steps.call(self.__wrapped__, self._roots, args, kwargs)


def steps_of(model: Any) -> Steps:
    """Return the programs of a model whose class is hooked. They live in the model, so they die with it."""
    steps = vars(model).get(_ATTRIBUTE)
    if steps is None or steps.owner() is not model:
        steps = vars(model)[_ATTRIBUTE] = Steps()
        steps.owner = weakref.ref(model, steps.forget)
    return steps


def call_model(call: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return ``call(model, *args, **kwargs)``, compiled if it decodes a few tokens."""
    if _inside.step or backend.active is None:
        return call(model, *args, **kwargs)
    tokens: Any = args[0] if args else kwargs.get("inputs")
    cache = kwargs.get("cache", next((each for each in args if type(each) is list), None))
    cached = cache is not None and isinstance(tokens, mx.array)
    length = tokens.shape[1] if cached and tokens.ndim == 2 else 0
    if length == 1 or (1 < length <= MOST_TOKENS and type(cache) is list and caches.take_several(cache)):
        if tokens.size <= MOST_ROWS:
            if args and tokens.dtype == mx.uint32 and not transforming():
                args = (tokens.view(mx.int32), *args[1:])  # Sampled tokens and a prompt's last then share a program.
            return steps_of(model).call(call.__get__(model), (model,), args, kwargs, Form(length, True))
        count("step", f"declined: more than {MOST_ROWS} tokens at once")
    if steps := vars(model).get(_ATTRIBUTE):
        steps.check((model,))
    with pacing.paced(tokens.size if cached else 0, cache if type(cache) is list else ()):
        return call(model, *args, **kwargs)
