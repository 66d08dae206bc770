"""A call of a model, taken apart: a decode step or a prompt."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import collectives
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.program import StepProgram
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import FlatFunction, arrays_in, flatten
from backend_cuda.kv import layers, sessions
from backend_cuda.runtime import backend, device
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

SWITCH = "EDGE0_STEP"

Function = Callable[..., Any]
Program = StepProgram | PromptProgram


class CallKind(NamedTuple):
    """What the caller knows of a decode step."""

    tokens: int = 1
    """How many it adds to each sequence."""
    independent: bool = False
    """Whether the sequences are known not to affect each other."""
    recurs: bool = False
    """Whether calls like it are sure to follow, so that it is compiled at first sight."""


class Call(ABC):
    """Making one raises ``Unsupported`` if no program could serve it."""

    section: str
    """Where ``stats()`` counts it."""
    tokens: int
    recurs: bool
    shapes: Any
    """The arguments' structure, shapes and types."""
    key: Any
    """Equal for calls that one program can serve, if it takes their number of tokens."""
    lengths: range
    """The numbers of tokens for which the outcome of :meth:`build` stands."""
    offset: int | None
    """The tokens that the first KV cache has seen."""

    def __init__(self, function: Function, args: Any, kwargs: Any) -> None:
        self.function, self.gpu = function, _target()
        self._bound = partial(function, *args, **kwargs)
        self.arrays: list[mx.array] = []
        lists: list[Any] = []
        self.tree = flatten((args, kwargs), self.arrays, lists)
        if len(lists) > 1:
            raise Unsupported("several lists of caches")
        self.cache = lists[0] if lists else []

    def op_by_op(self) -> Any:
        return self._bound()

    def recording(self) -> AbstractContextManager[collectives.Log]:
        """Keep what the real call exchanges with other ranks, if a program could do the same."""
        return nullcontext([])

    @abstractmethod
    def build(self, observer: Observer, result: Any) -> Program:
        """Trace and build a program, after ``observer`` has watched the real call give ``result``."""

    @abstractmethod
    def reopen(self) -> None:
        """Read the caches again, after they were put back as they were before the call."""

    @abstractmethod
    def run(self, program: Any) -> Any: ...

    @abstractmethod
    def outcome(self, result: Any) -> list[list[mx.array]]:
        """Return what the call has just written to each cache, and then its results."""

    def _cache_states(self) -> list[Any]:
        return [each.state for each in self.cache if each is not None]


class Step(Call):
    section = "step"

    def __init__(self, function: Function, args: Any, kwargs: Any, kind: CallKind) -> None:
        super().__init__(function, args, kwargs)
        self.tokens, self.recurs = kind.tokens, kind.recurs
        self.lengths = range(kind.tokens, kind.tokens + 1)
        self._rounded = kind.independent and len(self.arrays) == 1 and not collectives.in_use
        self.reopen()
        self.arrays = list(map(self._session.padded, self.arrays))
        self.shapes = self.tree, *[(x.shape, x.dtype) for x in self.arrays]
        self.key = self.shapes, self._session.signature, self.gpu
        self.offset = self._session.offset

    def reopen(self) -> None:
        self._session = sessions.session_of(self.cache, self.tokens, self._rounded)

    def recording(self) -> AbstractContextManager[collectives.Log]:
        return collectives.recording()

    def build(self, observer: Observer, result: Any) -> StepProgram:
        mx.eval(arrays_in(result), self._cache_states())  # Loads the weights in use, and no others.
        return StepProgram(FlatFunction(self.function, self.tree, observer), self._session, self.arrays, self.gpu)

    def run(self, program: StepProgram) -> Any:
        return program.run(self._session, self.arrays, self.cache)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        return [*layers.newest(self.cache, self.tokens), arrays_in(result)]


def _target() -> Gpu | None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        raise Unsupported(f"{SWITCH} turns it off")
    if transforming():
        raise Unsupported("a call inside mx.compile, mx.grad or another transformation")
    gpu = device.target()
    if gpu is None and backend.active != "cpu":
        raise Unsupported("the default device is not the GPU")
    return gpu
