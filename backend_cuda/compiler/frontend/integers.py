"""Integers that the host knows at each call, such as a cache's offset, as a model's code has them in a trace.

Each is a traced array, which MLX's ops take as it is. It also remembers which integer it is and what was added to it.
So two of them can bound a range or a slice, and comparing one in Python narrows the calls that the trace stands for.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.graph import Unsupported

INT32 = range(-(2**31), 2**31)

_IN_PYTHON = "the model uses a position or the length of a cache in Python"


class Scope:
    """The values of each integer for which the model's code takes the branches that it takes for the ``real`` ones.

    In a prompt, the slot ``~i`` stands for integer ``i`` plus the ``tokens``.
    """

    def __init__(self, real: Sequence[int], tokens: int = 0) -> None:
        self.real, self._tokens = real, tokens
        self.ranges: dict[int, range] = {}

    def value(self, slot: int) -> int:
        return self.real[slot] if slot >= 0 else self.real[~slot] + self._tokens

    def compare(self, compare: Callable[[int, int], bool], slot: int, other: int) -> bool:
        real, kept = self.value(slot), self.ranges.get(slot, INT32)
        for boundary in (other, other + 1):
            if compare(boundary - 1, other) != compare(boundary, other):
                kept = token_axis.side_of(kept, boundary, real)
        if len(kept) == 1 and real > 1:  # A loop that counts up to it would need a program for each value.
            raise Unsupported(_IN_PYTHON)
        self.ranges[slot] = kept
        return compare(real, other)


class _Tracing(threading.local):
    scope: Scope | None = None


_tracing = _Tracing()


@contextmanager
def narrowing(scope: Scope) -> Iterator[None]:
    """Let this thread's trace compare its integers."""
    _tracing.scope = scope
    try:
        yield
    finally:
        _tracing.scope = None


def _is_int(value: Any) -> bool:
    return type(value) in (int, token_axis.Length)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["TracedInt", Any], Any]:
    def method(self: "TracedInt", other: Any) -> Any:
        if type(other) is TracedInt and other.slot == self.slot and not token_axis.parse(abs(self.added - other.added)):
            return compare(self.added, other.added)
        result = compare(mx.array(self), mx.array(other) if type(other) is TracedInt else other)
        if type(other) is not int:
            return result
        if not token_axis.is_tracing() or abs(self.added) < token_axis.TOKENS // 2:
            return _Comparison(result, compare, self.slot, other - self.added)
        size = token_axis.parse(self.added)
        return _Comparison(result, compare, ~self.slot, other - size.extra) if size and size.factor == 1 else result

    return method


class TracedInt(mx.array):
    """The integer in ``slot``, whose array is ``base``, plus ``added``. Like an ``int``, it never changes in place."""

    def __init__(self, base: mx.array, slot: int, added: int = 0) -> None:
        super().__init__(base + added if added else base)
        self._base, self.slot, self.added = base, slot, added

    def __add__(self, other: Any) -> Any:
        if _is_int(other):
            return TracedInt(self._base, self.slot, self.added + int.__int__(other))
        return super().__add__(other)

    def __sub__(self, other: Any) -> Any:
        if _is_int(other):
            return self + -int.__int__(other)
        if (apart := distance(other, self)) is not None:
            return token_axis.Length(apart) if token_axis.parse(apart) else apart
        return super().__sub__(other)

    def __copy__(self) -> "TracedInt":
        return self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _refuse(self) -> NoReturn:
        raise Unsupported(_IN_PYTHON)

    def _not_in_place(self, _other: Any) -> Any:
        return NotImplemented

    __radd__ = __add__
    __index__ = __int__ = __float__ = _refuse
    item = max = __copy__  # type: ignore[assignment]  # Code that takes it for a batch's offsets asks for these.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _not_in_place
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class _Comparison(mx.array):
    """It narrows the scope only if Python branches on it. ``mx.where`` needs no other program."""

    def __init__(self, result: mx.array, compare: Callable[[int, int], bool], slot: int, other: int) -> None:
        super().__init__(result)
        self._question = compare, slot, other

    def __bool__(self) -> bool:
        if _tracing.scope is None:
            raise Unsupported(_IN_PYTHON)
        return _tracing.scope.compare(*self._question)


def is_at_least(slot: int, least: int) -> bool:
    """Say whether an integer is, and keep the trace to the calls that get the same answer."""
    return bool(_Comparison(mx.array(True), operator.ge, slot, least))


def distance(start: Any, stop: Any) -> int | None:
    """Return ``stop - start`` if both count from the same integer."""
    if type(start) is type(stop) is TracedInt and start.slot == stop.slot:
        return stop.added - start.added
    return None


class Unread:
    """Stands for a number among a call's arguments that is no part of the program, and so must go unused."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("the model uses a number among its arguments in Python")

    __bool__ = __index__ = __int__ = __float__ = __hash__ = __repr__ = __neg__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
