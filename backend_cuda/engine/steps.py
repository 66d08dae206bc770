"""Decide, at each call, whether to replay a program, to build one, or to run op by op."""

import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import collectives, weights
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine import agreement, nesting
from backend_cuda.engine.call import Call, Program
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.guard.snapshot import Guard
from backend_cuda.engine.history import FIRST_KINDS, WARMING_UP, History
from backend_cuda.engine.nesting import count
from backend_cuda.engine.prompt_call import Prompt
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.kv import layers
from backend_cuda.kv.roles import Roles
from backend_cuda.runtime import launch, progress

MAX_PROGRAMS = 64

_DIFFERS = "its result differs from the real step's"
_CHANGES_STATE = "the step changes Python state"

Otherwise = Callable[[str], Any]
"""Makes a call in another way. It takes the name of the counter that says why."""


class Entry(NamedTuple):
    """A program, or the reason for having none. Either stands while the guard holds."""

    guard: Guard
    program: Program | str


class _InParts(str):
    """A reason for having no program, where the modules that the call runs may have theirs."""


class Steps:
    """The programs of one function. They keep neither it nor its owner alive."""

    def __init__(self, ignore: Collection[str] = ()) -> None:
        self.programs = OrderedDict[tuple[Any, Any], Entry]()
        """By a call's key and its scope, least recently used first."""
        self.roles: dict[Any, Roles] = {}
        self.parts = weakref.WeakSet[Steps]()
        """Those of the modules that have run as its parts."""
        self._unused = Counter[Any]()
        """What was compiled since an entry was last used again: a structure's shapes, and a section's structures."""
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

    def drop_stale(self) -> None:
        """Check for a change, here and in the parts."""
        if self.programs and (owner := self.owner()) is not None:
            self.check(owner)
        for part in list(self.parts):
            if part is not self:
                part.drop_stale()

    def restart(self, caches: Sequence[Any]) -> None:
        """Note a prompt. The decode steps that follow it are a new sequence."""
        if caches:
            self._histories["step"].pop(layers.first(caches), None)

    def reasons_to_split(self, caches: Sequence[Any]) -> dict[Any, str]:
        """Return why each kind of this sequence's steps runs in parts."""
        history = self._histories["step"].get(layers.first(caches)) if caches else None
        return history.in_parts if history else {}

    def serve(self, call: Call, roots: Sequence[Any], otherwise: Otherwise, split: Otherwise | None = None) -> Any:
        """Return the call's result. It reads only what ``roots`` lead to, and the first of them owns it.

        If it can have no program for as long as the model stays as it is, ``split`` runs it in parts.
        """
        owner, key = roots[0], self._key_of(call)
        if isinstance(call, Prompt) and (known := self.programs.get(key)) and isinstance(known.program, PromptProgram):
            with suppress(Unsupported):  # The guard takes up to a millisecond, so the GPU starts first.
                result = call.run(known.program, is_current=lambda: self.check(owner, key) is known)
                count(call.section, "replays")
                self._note_use(call)
                return result
        entry = self.check(owner, key)
        history = self._history(call)
        if history.is_waiting():
            count(call.section, history.reason)
            return call.op_by_op()
        probation, history.probation = history.probation, None
        is_steady = probation.holds(owner) if probation else history.generation == self._generation
        history.generation = self._generation
        if not (is_steady or (call.recurs and not call.cache and not probation and history.forgives_change())):
            result, observer = self._observe(call, roots)
            self._back_off(call, history, observer, owner)
            return result
        if not call.recurs and not call.cache and len(history.recurring) < FIRST_KINDS:
            history.recurring.add(call.shapes)
        is_due = call.recurs and (entry is not None or not self._keeps_changing(call))
        if not (is_due or history.recurs(call.shapes)):
            return otherwise(WARMING_UP)
        if entry is None:
            self._unused[call.section] += call.structure not in self._unused
            self._unused[call.structure] += 1
            with progress.waiting("compiling the model"):
                return self._compile(call, roots, history, split)
        self._note_use(call)
        if split and type(entry.program) is _InParts:
            return split(f"declined: {entry.program}")
        if isinstance(entry.program, str):
            count(call.section, f"declined: {entry.program}")
            return call.op_by_op()
        try:
            result = call.run(entry.program)
        except Unsupported as reason:
            return otherwise(f"declined: {reason}")
        count(call.section, "replays")
        return result

    def _keeps_changing(self, call: Call) -> bool:
        """Say whether calls like it have been compiled in vain, since their shapes or their structures never recur."""
        if call.structure in self._unused:
            return len(call.arrays) > 1 and self._unused[call.structure] >= FIRST_KINDS
        return self._unused[call.section] >= FIRST_KINDS

    def _note_use(self, call: Call) -> None:
        if self._unused:
            self._unused.pop(call.structure, None)
            self._unused.pop(call.section, None)

    def _key_of(self, call: Call) -> tuple[Any, Any]:
        """A key has several programs only if its model compares a length or a position with something."""
        if (call.key, call.scope) not in self.programs:
            for key, scope in self.programs:
                if key == call.key and call.is_within(scope):
                    return key, scope
        return call.key, call.scope

    def _history(self, call: Call) -> History:
        """Count the call in its sequence's history, which starts again if the caches were trimmed back."""
        histories = self._histories[call.section]
        sequence = layers.first(call.cache) if call.cache else self
        history = histories.get(sequence)
        if history is None or not history.continues_at(call.offset):
            history = histories[sequence] = History(self._generation, call.offset)
        history.calls += 1
        return history

    def _observe(self, call: Call, roots: Sequence[Any], may_split: bool = False) -> tuple[Any, Observer]:
        """Make the real call. So a step with side effects has them once, and a recorder never sees a traced array.

        If those show before its first part, the parts are compiled in this call already, as they will be in the next.
        """
        kinds = set(map(type, layers.leaves(call.cache)))
        observer = Observer((*roots, *call.arguments.kinds), kinds, self._ignore)

        def gives_up() -> bool:
            if observer.give_up_if_impure(_CHANGES_STATE):
                count(call.section, f"declined: {observer.refusal}")
                nested.enter_context(nesting.entered(False, self, needs_caches=bool(call.cache)))
            return observer.has_given_up

        with ExitStack() as nested:
            nesting.state.gives_up = gives_up if may_split else None
            nested.callback(setattr, nesting.state, "gives_up", None)
            return observer.real_call(call.op_by_op), observer

    def _back_off(self, call: Call, history: History, observer: Observer, owner: Any) -> None:
        history.probation = guard = observer.reads.guard
        guard.seal(owner)
        history.reason = WARMING_UP if guard.holds(owner) else f"declined: {_CHANGES_STATE}"
        history.back_off()
        count(call.section, history.reason)

    def _compile(self, call: Call, roots: Sequence[Any], history: History, split: Otherwise | None) -> Any:
        """Make the real call, and then the same call again through a new program, whose result is the one returned."""
        rewind = call.checkpoint()
        with call.recording() as exchanges:
            result, observer = self._observe(call, roots, may_split=split is not None)
        call.learn(observer, result)
        guard, owner = observer.reads.guard, roots[0]
        if observer.has_given_up:
            self._add(call, Guard(), _InParts(observer.refusal), owner)
            return result
        can_repeat = not observer.refusal and call.arguments.can_rewind() and not collectives.in_use
        if not weights.can_load(observer.reads.arrays):
            count(call.section, "declined: lazy weights that do not fit in memory")
            return result
        try:
            if not observer.refusal:
                self._load_weights(call, observer, result)
            program = guard.holds(owner) and (observer.refusal or _build(call, observer, result, exchanges))
            if not (program and guard.holds(owner)):
                self._back_off(call, history, observer, owner)
                return result
            if not isinstance(program, str):
                with launch.compiling(call.kernels(program)):  # The real call may be waiting for kernels of its own.
                    real, result = call.outcome(result), None
                    mx.eval(real)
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
        if isinstance(program, str) and split and can_repeat:
            self._add(call, guard, _InParts(program), owner)
            rewind()
            del result, rewind  # They hold the caches' buffers.
            return split(f"declined: {program}")
        self._add(call, guard, program, owner)
        count(call.section, f"declined: {program}" if isinstance(program, str) else "replays")
        return result

    def _load_weights(self, call: Call, observer: Observer, result: Any) -> None:
        """Evaluating the real call loads those in use, and no others. If none is lazy, the trace need not wait."""
        if not weights.load_if_small(observer.reads.arrays):
            call.compute(result)
        elif self._ignore:  # Those attributes may hold more. A prompt's logits are large, and may never be needed.
            call.compute(None if isinstance(call, Prompt) else result)

    def _add(self, call: Call, guard: Guard, program: Program | str, owner: Any) -> None:
        """A call that runs in parts often keeps arrays of each sequence, such as its positions, in its module."""
        guard.seal(owner, ignores_arrays=type(program) is _InParts)
        if len(self.programs) >= MAX_PROGRAMS:
            self.programs.popitem(last=False)
        self.programs[call.key, call.scope] = Entry(guard, program)


def _build(call: Call, observer: Observer, result: Any, exchanges: collectives.Log) -> Program | str:
    count(call.section, "traces")
    try:
        tree, _, numbers = call.arguments.outcome(result)
        program = call.build(observer)
        collectives.require_same(program.outputs, exchanges)
    except Unsupported as reason:
        return str(reason)
    is_alike = program.results.tree == tree and program.results.numbers(call.integers(), call.tokens) == numbers
    return program if is_alike else _DIFFERS


class _Disagrees(Unsupported):
    """A program's first run does not match the real call."""


def _checked_run(call: Call, program: Program, real: Sequence[agreement.Stage], exchanges: collectives.Log) -> Any:
    with collectives.replaying(exchanges) as replayed:
        result = call.run(program)
    sends_alike = agreement.agree(program.outputs, collectives.sent(replayed), collectives.sent(exchanges))
    if not (sends_alike and agreement.agree(program.outputs, call.outcome(result), real)):
        raise _Disagrees
    return result
