"""Where this thread stands among calls of modules that call each other.

Only the outermost call is compiled. If it cannot be, it runs *in parts*: its own code op by op, and each module that
it calls as if that were the outermost.
"""

import threading
from collections.abc import Callable
from typing import Any

from backend_cuda.runtime import counters

PARTS = "parts"
"""Where ``stats()`` counts the calls of parts."""


class _Nesting(threading.local):
    is_inside = False
    """Whether a running call has taken charge of the modules that it calls."""
    whole: Any = None
    """The ``Steps`` of the innermost call that runs in parts."""
    needs_caches = False
    """Whether that call has caches. Its parts that have none are then too small to repay a program."""
    gives_up: Callable[[], bool] | None = None
    """While a call is observed and has called no part yet: says whether it is already known to run in parts."""


state = _Nesting()


class entered:
    """The context of a call. It is entered for each token, and a class costs less than a generator."""

    def __init__(self, is_inside: bool, whole: Any = None, needs_caches: bool = False) -> None:
        self._new = is_inside, whole or state.whole, needs_caches or state.needs_caches

    def __enter__(self) -> None:
        self._old = state.is_inside, state.whole, state.needs_caches
        state.is_inside, state.whole, state.needs_caches = self._new

    def __exit__(self, *_: Any) -> None:
        state.is_inside, state.whole, state.needs_caches = self._old


def count(section: str, name: str) -> None:
    counters.count(PARTS if state.whole else section, name)
