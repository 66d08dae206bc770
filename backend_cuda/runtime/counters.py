"""Counters that show which code ran."""

from collections import Counter, defaultdict
from typing import Any
from weakref import WeakSet

from backend_cuda.runtime import backend

_sections: defaultdict[str, Counter[str]] = defaultdict(Counter)
collectors: WeakSet[Any] = WeakSet()
"""Objects whose ``collect()`` adds what a GPU has counted."""


def count(section: str, name: str, amount: int = 1) -> None:
    """Add to one counter of :func:`stats`."""
    _sections[section][name] += amount


def stats() -> dict[str, Any]:
    """Return the active backend and, by section, the counters since the last reset.

    ``"kernels"`` counts launches as they enter MLX's graph, so once per trace under ``mx.compile``.
    ``"reference"`` counts the calls that the ``cpu`` backend served.
    """
    _collect()
    sections = {name: dict(counters) for name, counters in list(_sections.items())}
    return {"backend": backend.active, "kernels": {}, "reference": {}, "cache": {}, **sections}


def reset_stats() -> None:
    """Set every counter to zero."""
    _collect()
    _sections.clear()


def _collect() -> None:
    for collector in list(collectors):
        collector.collect()
