"""Decide, at each call, whether to replay a program, to build one, or to run op by op."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from backend_cuda.compiler import collectives, weights
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine import agreement
from backend_cuda.engine.call import Call, Program
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.guard.snapshot import Guard
from backend_cuda.engine.history import FIRST_KINDS, WARMING_UP, History
from backend_cuda.engine.prompt_call import Prompt
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import flatten
from backend_cuda.kv import layers
from backend_cuda.runtime.counters import count

MAX_PROGRAMS = 64

_DIFFERS = "its result differs from the real step's"
_CHANGES_STATE = "declined: the step changes Python state"

Otherwise = Callable[[str], Any]
"""Makes a call in another way. It takes the name of the counter that says why."""


class Entry(NamedTuple):
    """A program, or the reason for having none. Either stands while the guard holds."""

    guard: Guard
    program: Program | str


class Steps:
    """The programs of one function. They keep neither it nor its owner alive."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.programs = OrderedDict[tuple[Any, range], Entry]()
        """By a call's key and the lengths that they serve, least recently used first."""
        self._ignore, self._generation = ignore, 0
        self._histories = defaultdict[str, Any](weakref.WeakKeyDictionary)
        """By section, and then by sequence."""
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
        latest = entry or next(reversed(programs.values()), None)
        if latest and not latest.guard.holds(owner):
            count("step", "invalidations")
            self.programs = type(programs)()
            self._generation += 1
            return None
        if entry:
            programs.move_to_end(key)
        return entry

    def restart(self, cache: Any) -> None:
        """Note a prompt. The decode steps that follow it are a new sequence."""
        if type(cache) is list and layers.is_caches(cache):
            self._histories["step"].pop(layers.first(cache), None)

    def serve(self, call: Call, roots: Sequence[Any], otherwise: Otherwise) -> Any:
        """Return the call's result. It reads only what ``roots`` lead to, and the first of them owns it."""
        owner, key = roots[0], self._key_of(call)
        if isinstance(call, Prompt) and (known := self.programs.get(key)) and isinstance(known.program, PromptProgram):
            with suppress(Unsupported):  # The guard takes up to a millisecond, so the GPU starts first.
                result = call.run(known.program, is_current=lambda: self.check(owner, key) is known)
                count(call.section, "replays")
                return result
        entry = self.check(owner, key)
        history = self._history(call)
        if history.is_waiting():
            count(call.section, history.reason)
            return call.op_by_op()
        probation, history.probation = history.probation, None
        is_steady = probation.holds(owner) if probation else history.generation == self._generation
        history.generation = self._generation
        if not is_steady:
            result, observer = self._observe(call, roots)
            self._back_off(call, history, observer, owner)
            return result
        if not call.cache and len(history.recurring) < FIRST_KINDS:
            history.recurring.add(call.shapes)
        if not (call.recurs or history.recurs(call.shapes)):
            return otherwise(WARMING_UP)
        if entry is None:
            return self._compile(call, roots, history)
        if isinstance(entry.program, str):
            return otherwise(f"declined: {entry.program}")
        try:
            result = call.run(entry.program)
        except Unsupported as reason:
            return otherwise(f"declined: {reason}")
        count(call.section, "replays")
        return result

    def _key_of(self, call: Call) -> tuple[Any, range]:
        """A prompt has several programs only if its model compares the number of tokens with something."""
        if len(call.lengths) > 1:
            for key, lengths in self.programs:
                if call.tokens in lengths and key == call.key:
                    return key, lengths
        return call.key, call.lengths

    def _history(self, call: Call) -> History:
        """Count the call in its sequence's history, which starts again if the caches were trimmed back."""
        histories = self._histories[call.section]
        sequence = layers.first(call.cache) if call.cache else self
        history = histories.get(sequence)
        if history is None or not history.continues_at(call.offset):
            history = histories[sequence] = History(self._generation, call.offset)
        history.calls += 1
        return history

    def _observe(self, call: Call, roots: Sequence[Any]) -> tuple[Any, Observer]:
        """Make the real call. So a step with side effects has them once, and a recorder never sees a traced array."""
        kinds = set(map(type, layers.leaves(call.cache)))
        observer = Observer([*roots, *kinds], self._ignore)
        return observer.real_call(call.op_by_op), observer

    def _back_off(self, call: Call, history: History, observer: Observer, owner: Any) -> None:
        history.probation = guard = observer.reads.guard
        guard.seal(owner)
        history.reason = WARMING_UP if guard.holds(owner) else _CHANGES_STATE
        history.back_off()
        count(call.section, history.reason)

    def _compile(self, call: Call, roots: Sequence[Any], history: History) -> Any:
        """Make the real call, and then the same call again through a new program, whose result is the one returned."""
        rewind = layers.checkpoint(call.cache)
        call.reopen()
        with call.recording() as exchanges:
            result, observer = self._observe(call, roots)
        guard, owner = observer.reads.guard, roots[0]
        if not weights.can_load(observer.reads.arrays):
            count(call.section, "declined: lazy weights that do not fit in memory")
            return result
        try:
            program = guard.holds(owner) and (observer.refusal or _build(call, observer, result, exchanges))
            if not (program and guard.holds(owner)):
                self._back_off(call, history, observer, owner)
                return result
            if not isinstance(program, str):
                real, result = call.outcome(result), None
                rewind()
                call.reopen()
                try:
                    result = _checked_run(call, program, real, exchanges)
                except Unsupported as reason:
                    rewind()
                    with collectives.replaying(exchanges):
                        result = call.op_by_op()
                    if not isinstance(reason, _Disagrees):  # The fault lies with these caches, so keep nothing.
                        count(call.section, f"declined: {reason}")
                        return result
                    program = _DIFFERS
        except BaseException:  # An interrupted compile leaves the step undone, so that it can be repeated.
            rewind()
            raise
        guard.seal(owner)
        if len(self.programs) >= MAX_PROGRAMS:
            self.programs.popitem(last=False)
        self.programs[call.key, call.lengths] = Entry(guard, program)
        count(call.section, f"declined: {program}" if isinstance(program, str) else "replays")
        return result


def _build(call: Call, observer: Observer, result: Any, exchanges: collectives.Log) -> Program | str:
    count(call.section, "traces")
    try:
        tree = flatten(result, [], [])
        program = call.build(observer, result)
        collectives.require_same(program.outputs, exchanges)
    except Unsupported as reason:
        return str(reason)
    return program if program.tree == tree else _DIFFERS


class _Disagrees(Unsupported):
    """A program's first run does not match the real call."""


def _checked_run(call: Call, program: Program, real: Sequence[agreement.Stage], exchanges: collectives.Log) -> Any:
    with collectives.replaying(exchanges) as replayed:
        result = call.run(program)
    sends_alike = agreement.agree(program.outputs, collectives.sent(replayed), collectives.sent(exchanges))
    if not (sends_alike and agreement.agree(program.outputs, call.outcome(result), real)):
        raise _Disagrees
    return result
