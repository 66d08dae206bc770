"""Integer expressions with known ranges, so that reshapes cancel and neighbouring loads merge into vectors."""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple, Union


class Atom(NamedTuple):
    """C++ text for a value from 0 to ``high``. It is ``uniform`` if the block's number alone decides it.

    ``origin`` is ``(operator, dividend, divisor)`` for a quotient or a remainder.
    """

    text: str
    high: int
    uniform: bool
    origin: tuple[str, "Index", int] | None = None


class Index:
    """``constant + sum(factor * atom)``, evaluated in unsigned 32-bit arithmetic."""

    __slots__ = ("_text", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: Iterable[tuple[Atom, int]] = ()) -> None:
        self.constant = constant
        self.terms = tuple(sorted((term for term in terms if term[1] and term[0].high), key=lambda term: term[0].text))
        self.low = constant + sum(atom.high * factor for atom, factor in self.terms if factor < 0)
        self.high = constant + sum(atom.high * factor for atom, factor in self.terms if factor > 0)
        parts = [atom.text if factor == 1 else f"{atom.text} * {factor % 2**32}u" for atom, factor in self.terms]
        if constant or not parts:
            parts.append(f"{constant % 2**32}u")
        self._text = f"({' + '.join(parts)})" if len(parts) > 1 or " * " in parts[0] else parts[0]

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._text == other._text

    def __add__(self, other: Union["Index", int]) -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms) if other else self
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        constant = self.constant + other.constant
        remainders = {atom.origin[1:]: atom for atom in factors if atom.origin and atom.origin[0] == "%"}
        for atom, factor in factors.items():  # n / d * d + n % d is n.
            rest = remainders.get(atom.origin[1:]) if atom.origin and atom.origin[0] == "/" else None
            if atom.origin and rest and factor and factor == factors[rest] * atom.origin[2]:
                others = (term for term in factors.items() if term[0] not in (atom, rest))
                return Index(constant, others) + atom.origin[1] * factors[rest]
        return Index(constant, factors.items())

    def __mul__(self, factor: int) -> "Index":
        return self if factor == 1 else Index(self.constant * factor, ((a, f * factor) for a, f in self.terms))

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def split(self, step: int) -> tuple["Index", "Index"]:
        """Return ``(coarse, rest)`` with ``self == coarse * step + rest``, by moving whole terms."""
        coarse = Index(self.constant // step, ((atom, f // step) for atom, f in self.terms if f % step == 0))
        return coarse, Index(self.constant % step, (term for term in self.terms if term[1] % step))

    def grain(self, size: int) -> tuple[int, "Index", "Index"]:
        """Return the largest divisor ``step`` of ``size`` whose ``split`` leaves a rest below it, and that split."""
        for step in sorted({gcd(size, factor) for _, factor in self.terms} | {1}, reverse=True):
            coarse, rest = self.split(step)
            if rest.low >= 0 and rest.high < step:
                break
        return step, coarse, rest

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        whole, rest = self.split(divisor)
        if rest.low < 0:
            whole, rest = Index(), self
        if rest.high < divisor:
            return whole, rest
        step, coarse, fine = rest.grain(divisor)
        divisor //= step
        quotient = Atom(f"({coarse} / {divisor}u)", coarse.high // divisor, coarse.uniform, ("/", coarse, divisor))
        remainder = Atom(f"({coarse} % {divisor}u)", divisor - 1, coarse.uniform, ("%", coarse, divisor))
        return whole + Index(0, [(quotient, 1)]), Index(0, [(remainder, step)]) + fine

    @property
    def uniform(self) -> bool:
        return all(atom.uniform for atom, _ in self.terms)

    def clamped(self, size: int) -> "Index":
        """Return the index where it is within ``size``, and elsewhere some index that is."""
        if self.low >= 0 and self.high < size:
            return self
        step, coarse, fine = self.grain(size)
        return variable(f"clamp({coarse}, {size // step - 1})", size // step, coarse.uniform) * step + fine


Coords = tuple[Index, ...]
"""One index for each axis."""

ZERO = Index()


def variable(text: str, size: int, uniform: bool = False) -> Index:
    return Index(0, [(Atom(text, size - 1, uniform), 1)])


def flatten(coords: Sequence[Index], shape: Sequence[int]) -> Index:
    flat = ZERO
    for index, size in zip(coords, shape, strict=True):
        flat = flat * size + index
    return flat


def unflatten(flat: Index, shape: Sequence[int]) -> Coords:
    coords = [ZERO] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(axes[1:]):
        flat, coords[axis] = divmod(flat, shape[axis])
    if axes:
        coords[axes[0]] = flat
    return tuple(coords)


def reshape(coords: Coords, shape: Sequence[int], into: Sequence[int]) -> Coords:
    """Return the same element's coordinates in the shape ``into``, leaving alone the axes that both end with."""
    shape, into = list(shape), list(into)
    before, kept = list(coords), list[Index]()
    while into and shape and (1 in (shape[-1], into[-1]) or shape[-1] == into[-1]):
        if shape[-1] == 1:
            del shape[-1], before[-1]
        elif into.pop() == 1:
            kept.append(ZERO)
        else:
            del shape[-1]
            kept.append(before.pop())
    return (*unflatten(flatten(before, shape), into), *reversed(kept))
