"""Decide which calls of a sequence are compiled, from that sequence's own calls alone.

A compiled step rounds differently from the ops that it replaces. If the choice depended on what is compiled already,
the same prompt would give other text on its second run.
"""

from typing import Any

from backend_cuda.compiler.ir.graph import MAX_TOKENS
from backend_cuda.engine.guard.snapshot import Guard

WARMING_UP = "warm-up"
WARM_UP = 2
"""Calls that run op by op before a kind of call that may not recur is compiled."""
FIRST_KINDS = 4
"""A function with no caches is compiled at first sight for this many kinds of call."""

QUICK_CHANGES = 4
"""Calls with no caches have no sequences to change the model between. So this many changes in a row are taken so."""

_GAP = 16  # A kind of call that has not come for this many calls starts its warm-up again.
_PAID_OFF = 256  # Calls with no change that are worth a build.
_LONGEST_WAIT = 512


class History:
    """The calls of one sequence since its last prefill, or those of a function that has no caches."""

    def __init__(self, generation: int, position: int | None) -> None:
        self.generation = generation
        """How many times the model had changed at the last call."""
        self._start = self._position = position or 0
        self.calls = 0
        self.recurring: set[Any] = set()
        self.in_parts: dict[Any, str] = {}
        """Why each kind of call that runs in parts does."""
        self.probation: Guard | None = None
        """After a change, what must stay the same until the wait is over."""
        self.reason = WARMING_UP
        """Why the sequence waits."""
        self._hits: dict[Any, tuple[int, int]] = {}
        self._backoff = self._resumes = self._changes = self._last_change = 0

    def continues_at(self, position: int | None) -> bool:
        """Say whether a call goes on from the last. Speculative decoding trims a few tokens, and still does."""
        if position is None:
            return True
        last, self._position = self._position, position
        return position > max(self._start, last - MAX_TOKENS)

    def is_waiting(self) -> bool:
        return self.calls < self._resumes

    def forgives_change(self) -> bool:
        """Count a change, and say whether it is rare enough for the model to be compiled again at once."""
        self._changes = self._changes + 1 if self.calls - self._last_change < _PAID_OFF else 1
        self._last_change = self.calls
        return self._changes <= QUICK_CHANGES

    def back_off(self) -> None:
        """Wait after a change, twice as long as before unless the last program paid off."""
        is_soon = self._backoff and self.calls - self._resumes < _PAID_OFF
        self._backoff = min(2 * self._backoff, _LONGEST_WAIT) if is_soon else WARM_UP
        self._resumes = self.calls + self._backoff

    def recurs(self, kind: Any) -> bool:
        """Count a call, and say whether its kind has had its warm-up."""
        if kind not in self.recurring:
            seen, last = self._hits.pop(kind, (0, 0))
            seen = seen + 1 if self.calls - last <= _GAP else 1
            self._hits[kind] = seen, self.calls
            if len(self._hits) > _GAP:
                self._hits.pop(next(iter(self._hits)))
            if seen > WARM_UP:
                self.recurring.add(kind)
        return kind in self.recurring
