"""The axis of a prompt's tokens. One trace serves every length.

A trace gives that axis a size that no real axis has. Each size in the graph is then either fixed or a
:class:`Size`, and a replay puts the real count in. Python code gets such sizes as a :class:`Length`, whose comparisons
narrow the lengths that the trace stands for. The sequences of a batch have such a size too.
"""

import operator
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from backend_cuda.compiler.ir.graph import Unsupported

TOKENS = 274_177
"""A prime, so that its multiples are recognized in any product of sizes. No published vocabulary is near it."""
MAX_EXTRA = 64
"""The most rows that a model may add to the axis or drop from it, as a convolution does with its earlier tokens."""
ALL_LENGTHS = range(1, 1 << 17)
SEQUENCES = 941
"""A prime that divides no size near ``TOKENS``. Eight rows for each token of so many sequences still fit in an int32.

It is also the most that a batch may have, since a trace does not show a slice that ends later.
"""

REVIEWED_PACKAGES = {"mlx", "mlx_lm"}
"""Where these compare a length with a small number, they only pick the faster of two ways, and the way for long prompts
is right for short ones. Tests cover each architecture. A shim adds the package that it has checked."""

_OUR_PACKAGES = ("backend_cuda", "edge0_cuda_shims")
_IN_PYTHON = "the model computes with the number of tokens in Python"


class Size(NamedTuple):
    """A size that depends on the number of tokens."""

    factor: int
    extra: int

    def at(self, tokens: int) -> int:
        return self.factor * tokens + self.extra


def parse(size: int) -> Size | None:
    """Return how a traced size depends on the tokens, or ``None`` if it is fixed."""
    if abs(size - TOKENS) <= MAX_EXTRA:
        return Size(1, size - TOKENS)
    if size > 0 and size % TOKENS == 0:
        return Size(size // TOKENS, 0)
    return None


def side_of(values: range, boundary: int, real: int) -> range:
    """Return the values on the same side as ``real`` of a split just before ``boundary``."""
    if boundary <= real:
        return range(max(values.start, boundary), values.stop)
    return range(values.start, min(values.stop, boundary))


class Validity:
    """The ``lengths`` for which the model's code takes the branches that it takes for ``real`` tokens."""

    def __init__(self, real: int, lengths: range = ALL_LENGTHS, is_batch: bool = False) -> None:
        self.real, self.lengths, self.is_batch = real, lengths, is_batch
        self.sizes: set[int] = set()
        """The traced sizes that the model's code has had."""

    def split_at(self, length: int) -> None:
        """Keep the lengths on the real one's side of a boundary, which lies just before ``length``."""
        self.lengths = side_of(self.lengths, length, self.real)

    def compare(self, compare: Callable[[int, Any], bool], size: Size, other: Any) -> bool:
        """Answer for the real length, and keep only the lengths around it that would get the same answer."""
        reaches = bisect_left(range(ALL_LENGTHS.stop), other, key=size.at)
        for boundary in (reaches, reaches + 1):
            if compare(size.at(boundary - 1), other) != compare(size.at(boundary), other):
                self.split_at(boundary)
        return compare(size.at(self.real), other)


class _Tracing(threading.local):
    validity: Validity | None = None


_tracing = _Tracing()


@contextmanager
def tracing(validity: Validity) -> Iterator[None]:
    """Mark this thread's trace as a prompt's."""
    _tracing.validity = validity
    try:
        yield
    finally:
        _tracing.validity = None


def is_tracing() -> bool:
    return _tracing.validity is not None


def counts_sequences(size: int) -> bool:
    """Say whether a size is a multiple of the sequences of a batch that is being traced."""
    return size > 0 and size % SEQUENCES == 0 and _tracing.validity is not None and _tracing.validity.is_batch


def varies(size: int) -> bool:
    return parse(size) is not None or counts_sequences(size)


def fits(length: "Length", rows: int) -> bool:
    """Say whether a number of tokens is at most ``rows``, and keep only the lengths that get the same answer."""
    size, validity = parse(length.traced), _tracing.validity
    return bool(size and size.factor == 1 and validity and validity.compare(operator.le, size, rows))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def as_seen_by(caller: FrameType, size: int) -> int:
    """Return a size as the code in ``caller`` gets it. Our own ops take the stand-in as a plain number."""
    if not is_tracing() or not varies(size) or _package(caller) in _OUR_PACKAGES:
        return size
    return Length(size)


def refuse_plain_length(caller: FrameType, size: int) -> None:
    """``len()`` and ``int()`` give a plain number, whose comparisons cannot be followed."""
    if type(as_seen_by(caller, size)) is Length and _package(caller) not in REVIEWED_PACKAGES:
        raise Unsupported(_IN_PYTHON)


def _arithmetic(function: Callable[[int, int], int]) -> Callable[["Length", Any], Any]:
    def method(self: "Length", other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        if not isinstance(other, int):
            return NotImplemented
        result = function(self.traced, int.__int__(other))
        return Length(result) if varies(result) else self.refuse()

    return method


def _comparison(compare: Callable[[int, Any], bool]) -> Callable[["Length", Any], Any]:
    def method(self: "Length", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        size, validity = parse(self.traced), _tracing.validity
        if type(other) is Length:
            if other.traced != self.traced:
                self.refuse()
            return compare(0, 0)
        package = _package(sys._getframe(1))
        only_picks_a_way = package in REVIEWED_PACKAGES and other <= MAX_EXTRA and size is not None
        if validity is None or only_picks_a_way or package in _OUR_PACKAGES:
            return compare(self.traced, other)
        if size and not counts_sequences(self.traced):
            return validity.compare(compare, size, other)
        if other > 2 or compare(2, other) != compare(3, other):  # A batch has at least two sequences.
            self.refuse()
        return compare(2, other)

    return method


class Length(int):
    """A size that depends on the tokens. MLX takes it as a number. Python may add to it, multiply it and compare it."""

    def __init__(self, size: int) -> None:
        if _tracing.validity:
            _tracing.validity.sizes.add(size)

    @property
    def traced(self) -> int:
        return int.__int__(self)

    def refuse(self, *_: Any) -> NoReturn:
        raise Unsupported(_IN_PYTHON)

    def __int__(self) -> int:
        """MLX's bindings convert their arguments with this. So does ``int()``, which the caller must then name."""
        caller = sys._getframe(1)
        if "int" in caller.f_code.co_names:
            refuse_plain_length(caller, self.traced)
        return self.traced

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = __float__ = __neg__ = __pos__ = __abs__ = __invert__ = __round__ = __rsub__ = bit_length = refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = refuse
    __pow__ = __rpow__ = __lshift__ = __rshift__ = __and__ = __rand__ = __or__ = __xor__ = __repr__ = refuse
