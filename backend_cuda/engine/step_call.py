"""A call of a model on one token of each sequence, or on a few."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import collectives, launches
from backend_cuda.compiler.frontend import integers
from backend_cuda.compiler.ir.builder import resized
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.call import Call, Function
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.program import StepProgram
from backend_cuda.engine.trees import FlatFunction
from backend_cuda.kv import layers, sessions
from backend_cuda.kv.contexts import Contexts
from backend_cuda.kv.roles import Roles, find_roles
from backend_cuda.runtime.launch import Kernel


class CallKind(NamedTuple):
    """What the caller knows of a decode step."""

    tokens: int = 1
    """How many it adds to each sequence."""
    independent: bool = False
    """Whether the sequences are known not to affect each other."""
    recurs: bool = False
    """Whether calls like it are sure to follow, so that it is compiled at first sight."""
    sequences: int = 1


@cache
def _no_roles(arrays: int) -> Roles:
    return Roles([None] * arrays)


class Step(Call):
    """With ``roles``, numbers and the lengths of contexts are run-time data. It keeps there what it learns of those."""

    section = "step"

    def __init__(
        self, function: Function, args: Any, kwargs: Any, kind: CallKind, roles: dict[Any, Roles] | None = None
    ) -> None:
        super().__init__(function, args, kwargs, numbers_are_data=roles is not None)
        self.tokens, self.recurs, self._sequences = kind.tokens, kind.recurs, kind.sequences
        self._roles, self._ranges = roles if len(self.arrays) > 1 else None, dict[int, range]()
        is_by_sequence = bool(self.cache) and len({x.shape for x in self.arrays}) == 1
        self._rounded = kind.independent and is_by_sequence and not collectives.in_use
        self._family = (self.structure, *[x.ndim for x in self.arrays]) if self._roles is not None else None
        self.reopen()
        self.offset = self._session.offset
        self._describe()

    def reopen(self) -> None:
        self._session = sessions.session_of(self.cache, self.tokens, self._rounded)
        self._integers = self._session.integers()

    def _describe(self) -> None:
        session, arrays = self._session, self.arrays
        arrays = list(map(session.padded, arrays)) if session.repeats else arrays
        roles = (self._roles and self._roles.get(self._family)) or _no_roles(len(arrays))
        self._contexts = Contexts(arrays, roles, self.tokens)
        fixed = [(arrays[i].shape, arrays[i].dtype) for i in roles.fixed]
        self.shapes = self.structure, self._contexts.signature, *fixed
        self.key = self.shapes, session.signature, self.gpu

    def integers(self) -> list[int]:
        numbers = [each if type(each) is int else 0 for each in self.arguments.numbers]
        return self._integers + self._contexts.integers() + numbers

    @property
    def scope(self) -> Hashable:
        return tuple(self._ranges.items())

    def is_within(self, scope: Any) -> bool:
        values = self.integers()
        return all(values[slot] in allowed for slot, allowed in scope)

    def recording(self) -> AbstractContextManager[collectives.Log]:
        return collectives.recording()

    def learn(self, observer: Observer, result: Any) -> None:
        if self._roles is None:
            return
        with suppress(Unsupported):
            found = find_roles(self.arrays, observer.extended, self._arrays_in(result), self._sequences, self.tokens)
            self._roles[self._family] = self._roles.get(self._family, found).updated(found)
            self._describe()

    def build(self, observer: Observer) -> StepProgram:
        function, scope = FlatFunction(self.function, self.tree, observer), integers.Scope(self.integers())
        try:
            with integers.narrowing(scope):
                return StepProgram(function, self._session, self._contexts, len(self.arguments.numbers), self.gpu)
        finally:
            self._ranges = scope.ranges

    def kernels(self, program: StepProgram) -> list[Kernel]:
        return launches.kernels_of(program.runner(self._session.capacities + self._contexts.capacities))

    def run(self, program: StepProgram) -> Any:
        return program.run(self._session, self._contexts, self.integers(), self.arguments)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        """An argument that has grown is a cache like any other."""
        axes = {}
        for shape, _, axis, group, grows in self._contexts.each.values():
            if grows:
                axes[resized(shape, axis, self._contexts.lengths[group] + self.tokens)] = axis
        made = self._arrays_in(result)
        grown = [[mx.moveaxis(x, axes[x.shape], 0)[-self.tokens :]] for x in made if x.shape in axes]
        return [*layers.newest(self.cache, self.tokens), *grown, [x for x in made if x.shape not in axes]]
