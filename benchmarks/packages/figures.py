"""What a case is, and the timers that the cases share."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

_UNTIMED_STEPS, _TIMED_STEPS = 8, 128
_LONGEST_RATE = 0.4
"""The seconds after which a slow side has made enough tokens."""
MOST_TOKENS = _UNTIMED_STEPS + _TIMED_STEPS + 1


@dataclass
class Figure:
    """One number of a case. A case yields these, and builds what each needs just before."""

    name: str
    unit: str
    sample: Callable[[], float]
    warm_ups: int = 4
    """The samples after which our side has compiled all that it will."""
    stock_warm_ups: int = 2
    op_by_op: bool = False
    """Whether our side is also timed with ``EDGE0_STEP=0``."""
    column: str | None = None
    """The column of a figure that only our side has."""


def milliseconds(work: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    work(*args)
    return 1000 * (time.perf_counter() - began)


def rate(steps: Iterator[Any]) -> float:
    """Return the steps per second of a generator that has got going."""
    list(islice(steps, _UNTIMED_STEPS))
    began = time.perf_counter()
    for done, _ in enumerate(steps, 1):
        seconds = time.perf_counter() - began
        if done == _TIMED_STEPS or seconds > _LONGEST_RATE:
            return done / seconds
    raise RuntimeError("the generation ended early")


def expect_tokens(made: int, wanted: int) -> None:
    """Times compare only if both sides made as many tokens."""
    if made != wanted:
        raise RuntimeError(f"made {made} tokens instead of {wanted}")
