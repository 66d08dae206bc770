"""Decide, at each call of a step, whether to replay a program, to build one, or to run op by op."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import weights
from backend_cuda.compiler.ir.graph import MAX_TOKENS, Unsupported
from backend_cuda.engine import agreement
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.guard.snapshot import Guard
from backend_cuda.engine.history import FIRST_KINDS, History
from backend_cuda.engine.program import Program
from backend_cuda.engine.trees import flatten
from backend_cuda.kv import sessions
from backend_cuda.runtime import backend, device, pacing
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

SWITCH = "EDGE0_STEP"
MAX_ROWS = 64
"""Sequences times tokens, in one step."""
MAX_PROGRAMS = 64

Function = Callable[..., Any]

_ATTRIBUTE = "_edge0_steps"
_DIFFERS = "its result differs from the real step's"
_CHANGES_STATE = "declined: the step changes Python state"


class _Inside(threading.local):
    step = False


_inside = _Inside()


class CallKind(NamedTuple):
    """What the caller knows of a call."""

    tokens: int = 1
    """How many it adds to each sequence."""
    independent: bool = False
    """Whether the sequences are known not to affect each other."""
    recurs: bool = False
    """Whether calls like it are sure to follow, so that it is compiled at first sight."""


class Entry(NamedTuple):
    """A program, or the reason for having none. Either stands while the guard holds."""

    guard: Guard
    program: Program | str


class _Call:
    """A call, taken apart. Raises ``Unsupported`` if no program could serve it."""

    def __init__(self, function: Function, args: Any, kwargs: Any, form: CallKind) -> None:
        self.function, self.gpu, self.form = function, _target(), form
        self.op_by_op = partial(function, *args, **kwargs)
        arrays, lists = list[mx.array](), list[Any]()
        self.tree = flatten((args, kwargs), arrays, lists)
        if len(lists) > 1:
            raise Unsupported("several lists of caches")
        self.cache = lists[0] if lists else []
        self.session = sessions.session_of(self.cache, form.tokens, form.independent and len(arrays) == 1)
        self.arrays = list(map(self.session.padded, arrays))
        self.kind = self.tree, *[(x.shape, x.dtype) for x in self.arrays]
        self.key = self.kind, self.session.signature, self.gpu

    def outcome(self, result: Any) -> list[list[mx.array]]:
        """Return what the call has just written to each cache, and then its results."""
        flatten(result, arrays := list[mx.array](), [])
        return [*sessions.newest(self.cache, self.form.tokens), arrays]


class Steps:
    """The programs of one function. They keep neither it nor its owner alive."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.programs = OrderedDict[Any, Entry]()
        """By kind of call, least recently used first."""
        self._ignore, self._generation = ignore, 0
        self._histories = weakref.WeakKeyDictionary[Any, History]()
        self.owner: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self._ignore,)

    def forget(self, *_: Any) -> None:
        """Use no global: a model may die as Python exits, after this module has been emptied."""
        self.programs = type(self.programs)()
        self._histories.clear()

    def check(self, owner: Any, key: Any = None) -> Entry | None:
        """Return the entry for ``key``. If anything has changed, drop them all, and with them the old weights."""
        programs = self.programs
        entry = programs.get(key)
        if (latest := entry or next(reversed(programs.values()), None)) and not latest.guard.holds(owner):
            count("step", "invalidations")
            self.programs, self._generation = type(programs)(), self._generation + 1
            return None
        if entry:
            programs.move_to_end(key)
        return entry

    def prefill(self, owner: Any, cache: Any) -> None:
        """Note a call that is no step. What follows it is a new sequence."""
        self.check(owner)
        if type(cache) is list and sessions.is_caches(cache):
            self._histories.pop(sessions.first(cache), None)

    def call(self, function: Function, roots: Sequence[Any], args: Any, kwargs: Any, form: CallKind) -> Any:
        """Return ``function(*args, **kwargs)``. It reads only what ``roots`` lead to, and the first of them owns it."""
        _inside.step = True
        try:
            try:
                call = _Call(function, args, kwargs, form)
            except Unsupported as reason:
                count("step", f"declined: {reason}")
            else:
                return self._call(call, roots)
            return function(*args, **kwargs)
        finally:
            _inside.step = False

    def _call(self, call: _Call, roots: Sequence[Any]) -> Any:
        entry = self.check(roots[0], call.key)
        history = self._history(call)
        if history.is_waiting():
            count("step", history.excuse)
            return call.op_by_op()
        probation, history.probation = history.probation, None
        is_steady = probation.holds(roots[0]) if probation else history.generation == self._generation
        history.generation = self._generation
        if not is_steady:
            result, observer = self._observe(call, roots)
            self._back_off(history, observer, roots[0])
            return result
        if not call.cache and len(history.recurring) < FIRST_KINDS:
            history.recurring.add(call.kind)
        if not (call.form.recurs or history.recurs(call.kind)):
            count("step", "warm-up")
            return call.op_by_op()
        if entry is None:
            return self._compile(call, roots, history)
        if isinstance(entry.program, str):
            count("step", f"declined: {entry.program}")
            return call.op_by_op()
        count("step", "replays")
        return entry.program.run(call.session, call.arrays, call.cache)

    def _history(self, call: _Call) -> History:
        """Count the call in its sequence's history, which starts again if the caches were trimmed back."""
        sequence, position = sessions.first(call.cache) if call.cache else self, call.session.position
        history = self._histories.get(sequence)
        if history is None or not history.continues_at(position):
            history = self._histories[sequence] = History(self._generation, position)
        history.calls += 1
        return history

    def _observe(self, call: _Call, roots: Sequence[Any]) -> tuple[Any, Observer]:
        """Make the real call. So a step with side effects has them once, and a recorder never sees a traced array."""
        observer = Observer([*roots, *sessions.kinds(call.cache)], self._ignore)
        return observer.real_call(call.op_by_op), observer

    def _back_off(self, history: History, observer: Observer, owner: Any) -> None:
        history.probation = guard = observer.reads.guard
        guard.seal(owner)
        history.excuse = "warm-up" if guard.holds(owner) else _CHANGES_STATE
        history.back_off()
        count("step", history.excuse)

    def _compile(self, call: _Call, roots: Sequence[Any], history: History) -> Any:
        """Make the real call, and then the same call again through a new program, whose result is the one returned."""
        session = sessions.Session(call.cache, *call.session.purpose[1:])  # The real call ends a running one.
        rewind = sessions.checkpoint(call.cache)
        result, observer = self._observe(call, roots)
        guard, owner = observer.reads.guard, roots[0]
        if not weights.can_load(observer.reads.arrays):
            count("step", "declined: lazy weights that do not fit in memory")
            return result
        try:
            program = guard.holds(owner) and (observer.refusal or _build(call, session, observer, result))
            if not (program and guard.holds(owner)):
                self._back_off(history, observer, owner)
                return result
            if isinstance(program, Program):
                real = call.outcome(result)
                rewind()
                result = program.run(session, call.arrays, call.cache)
                if not agreement.agree(program.outputs, call.outcome(result), real):
                    rewind()
                    program, result = _DIFFERS, call.op_by_op()
        except BaseException:  # An interrupted compile leaves the step undone, so that it can be repeated.
            rewind()
            raise
        guard.seal(owner)
        if len(self.programs) >= MAX_PROGRAMS:
            self.programs.popitem(last=False)
        self.programs[call.key] = Entry(guard, program)
        count("step", f"declined: {program}" if isinstance(program, str) else "replays")
        return result


def _build(call: _Call, session: sessions.Session, observer: Observer, result: Any) -> Program | str:
    count("step", "traces")
    try:
        tree = flatten(result, arrays := list[mx.array](), [])
        mx.eval(arrays, [each.state for each in call.cache if each is not None])  # Loads the weights in use, no others.
        program = Program(call.function, observer, call.tree, session, call.arrays, call.gpu)
        return program if program.tree == tree else _DIFFERS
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


class CompiledStep:
    """What ``backend_cuda.compile_step`` returns. Its other attributes are the function's."""

    def __init__(self, function: Function, watch: Sequence[Any] | None, ignore: Collection[str]) -> None:
        self.__wrapped__, self.steps = function, Steps(ignore)
        self._roots = (function, *(watch or ()))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if backend.active is None or _inside.step:
            return self.__wrapped__(*args, **kwargs)
        return self.steps.call(self.__wrapped__, self._roots, args, kwargs, CallKind())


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
    if length == 1 or (1 < length <= MAX_TOKENS and type(cache) is list and sessions.take_several(cache)):
        if tokens.size <= MAX_ROWS:
            if args and tokens.dtype == mx.uint32 and not transforming():
                args = (tokens.view(mx.int32), *args[1:])  # Sampled tokens and a prompt's last then share a program.
            is_plain = len([each for each in (*args, *kwargs.values()) if each is not None]) == 2
            form = CallKind(length, independent=True, recurs=length == 1 and is_plain)
            return steps_of(model).call(call.__get__(model), (model, call), args, kwargs, form)
        count("step", f"declined: more than {MAX_ROWS} tokens at once")
    if steps := vars(model).get(_ATTRIBUTE):
        steps.prefill(model, cache)
    with pacing.paced(tokens.size if cached else 0, cache if type(cache) is list else ()):
        return call(model, *args, **kwargs)
