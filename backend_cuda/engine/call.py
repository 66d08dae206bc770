"""A call of a model, taken apart: a decode step or a prompt."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import collectives, weights
from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.program import StepProgram
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import FlatFunction, flatten
from backend_cuda.kv import layers, pacing, sessions
from backend_cuda.kv.prompts import PromptSession
from backend_cuda.runtime import backend, device
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

SWITCH = "EDGE0_STEP"

Function = Callable[..., Any]
Program = StepProgram | PromptProgram

_COMPARED_TOKENS = 16
"""A prompt's program is checked on this many of its last tokens, which depend on all the others."""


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
        mx.eval(_arrays_in(result), self._cache_states())  # Loads the weights in use, and no others.
        return StepProgram(FlatFunction(self.function, self.tree, observer), self._session, self.arrays, self.gpu)

    def run(self, program: StepProgram) -> Any:
        return program.run(self._session, self.arrays, self.cache)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        return [*layers.newest(self.cache, self.tokens), _arrays_in(result)]


class Prompt(Call):
    """Any number of ``tokens`` of one sequence.

    The first ``per_token`` arrays among the arguments, by default all, have the tokens along their second axis.
    """

    section = "prompt"
    recurs = True

    def __init__(self, function: Function, args: Any, kwargs: Any, tokens: int, per_token: int | None) -> None:
        super().__init__(function, args, kwargs)
        if not self.cache:
            raise Unsupported("a cache that is not one of mlx-lm's")
        if tokens not in token_axis.ALL_LENGTHS:
            raise Unsupported(f"a prompt of no tokens, or of over {token_axis.ALL_LENGTHS[-1]:,}")
        by_token = self.arrays[:per_token]
        if any(x.shape[:2] != (1, tokens) for x in by_token):
            raise Unsupported("a prompt with an argument that is not one row for each token")
        self.tokens, self.lengths = tokens, token_axis.ALL_LENGTHS
        self.reopen()
        self._specs = [((1, token_axis.TOKENS, *x.shape[2:]), x.dtype) for x in by_token]
        self._specs += [(x.shape, x.dtype) for x in self.arrays[len(by_token) :]]
        self.shapes = self.tree, *self._specs
        self.key = self.shapes, self._session.signature, self.gpu
        self.offset = next(iter(self._session.integers()[1:]), None)

    def reopen(self) -> None:
        self._session = PromptSession(self.cache, self.tokens)

    def op_by_op(self) -> Any:
        with pacing.paced(self.tokens, self.cache):
            return super().op_by_op()

    def build(self, observer: Observer, result: Any) -> PromptProgram:
        mx.eval(self._cache_states())
        if weights.lazy_bytes(observer.reads.arrays):  # Otherwise the logits wait until they are sure to be needed.
            mx.eval(_arrays_in(result))
        function, validity = FlatFunction(self.function, self.tree, observer), token_axis.Validity(self.tokens)
        try:
            return PromptProgram(function, self._session, self._specs, validity, self.gpu)
        finally:
            self.lengths = validity.lengths

    def run(self, program: PromptProgram, is_current: Callable[[], bool] | None = None) -> Any:
        return program.run(self._session, self.arrays, self.cache, is_current)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        compared = min(self.tokens, _COMPARED_TOKENS)

        def last_rows(x: mx.array) -> mx.array:
            return x[:, -compared:] if x.shape[:2] == (1, self.tokens) else x

        mx.eval(results := [last_rows(x) * 1 for x in _arrays_in(result)])  # A copy lets go of the other rows.
        return [*layers.newest(self.cache, compared), results]


def _arrays_in(result: Any) -> list[mx.array]:
    arrays: list[mx.array] = []
    flatten(result, arrays, [])
    return arrays


def _target() -> Gpu | None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        raise Unsupported(f"{SWITCH} turns it off")
    if transforming():
        raise Unsupported("a call inside mx.compile, mx.grad or another transformation")
    gpu = device.target()
    if gpu is None and backend.active != "cpu":
        raise Unsupported("the default device is not the GPU")
    return gpu
