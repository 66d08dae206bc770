"""A call of a model, taken apart: a decode step or a prompt."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import collectives
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.program import StepProgram
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import Arguments
from backend_cuda.kv import layers
from backend_cuda.runtime import backend, device
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

SWITCH = "EDGE0_STEP"

Function = Callable[..., Any]
Program = StepProgram | PromptProgram


class _Hashed:
    """A key that is looked up several times in a call, and is too large to hash each time."""

    __slots__ = ("_hash", "_value")

    def __init__(self, value: Hashable) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is _Hashed and self._value == other._value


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
    offset: int | None
    """The tokens that the first KV cache has seen."""

    def __init__(self, function: Function, args: Any, kwargs: Any, numbers_are_data: bool = False) -> None:
        self.function, self.gpu = function, target()
        self._bound = partial(function, *args, **kwargs)
        self.arguments = arguments = Arguments(args, kwargs, numbers_are_data)
        self.arrays, self.cache, self.tree = arguments.arrays, arguments.caches, arguments.tree
        self.structure = _Hashed((getattr(function, "__func__", None), self.tree, arguments.distinct))
        """Equal for calls that differ only in their arrays' shapes and types. A module may call its base class."""

    @property
    @abstractmethod
    def scope(self) -> Hashable:
        """Which calls with this key the outcome of :meth:`build` stands for."""

    @abstractmethod
    def is_within(self, scope: Any) -> bool: ...

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that puts the arguments and the caches back as they are now."""
        rewind_caches = layers.checkpoint(self.cache)
        self.arguments.remember()
        self.reopen()

        def rewind() -> None:
            rewind_caches()
            self.arguments.rewind()

        return rewind

    def learn(self, observer: Observer, result: Any) -> None:  # noqa: B027
        """Take what the real call shows of its arguments. This may change the key."""

    def op_by_op(self) -> Any:
        return self._bound()

    def recording(self) -> AbstractContextManager[collectives.Log]:
        """Keep what the real call exchanges with other ranks, if a program could do the same."""
        return nullcontext([])

    def compute(self, result: Any) -> None:
        """Evaluate all that the real call has made."""
        with suppress(Unsupported):  # Then there will be no program.
            mx.eval(layers.arrays_of(self.cache), self._arrays_in(result))

    @abstractmethod
    def build(self, observer: Observer) -> Program:
        """Trace and build a program, after ``observer`` has watched the real call."""

    @abstractmethod
    def kernels(self, program: Any) -> list[Kernel]:
        """Return those that the program needs for this call."""

    @abstractmethod
    def integers(self) -> list[int]:
        """Return those that a program is given."""

    @abstractmethod
    def reopen(self) -> None:
        """Read the caches again, after they were put back as they were before the call."""

    @abstractmethod
    def run(self, program: Any) -> Any: ...

    @abstractmethod
    def outcome(self, result: Any) -> list[list[mx.array]]:
        """Return what the call has just written to each cache, and then its results."""

    def _arrays_in(self, result: Any) -> list[mx.array]:
        """Return the arrays that the call made, among its results or in its arguments."""
        return self.arguments.outcome(result).arrays


def target() -> Gpu | None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "off", "false", "no"):
        raise Unsupported(f"{SWITCH} turns it off")
    if transforming():
        raise Unsupported("a call inside mx.compile, mx.grad or another transformation")
    gpu = device.target()
    if gpu is None and backend.active != "cpu":
        raise Unsupported("the default device is not the GPU")
    return gpu
