"""The counters and the scratch buffer of a launch, in memory that we allocate.

An output of MLX may reuse a buffer that the host has freed. On WSL and Jetson that is pinned RAM, and polling a counter
across the bus makes a step a hundred times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx

from backend_cuda.runtime import device, memory, turns

_NEEDING = "the step's buffers"


class Turn(NamedTuple):
    """The addresses that one launch may use."""

    counters: int
    scratch: int
    used: int
    """The counters of the launch before, of which this one must clear ``used_bytes``."""
    used_bytes: int
    queued: list[mx.array]
    """What is added here is queued at the end of the turn."""


class Workspace:
    """All programs on one GPU share it, so their launches take turns. It grows to the largest of them."""

    clean: memory.OnGpu
    """Counters that are all zero."""
    used: memory.OnGpu
    """The counters of the last launch."""

    def __init__(self) -> None:
        self._counter_bytes = self._scratch_bytes = self._used_bytes = 0

    @contextmanager
    def turn(self, counter_bytes: int, scratch_bytes: int) -> Iterator[Turn]:
        with turns.turn.lock:
            if scratch_bytes > self._scratch_bytes:
                self._scratch = memory.OnGpu(scratch_bytes, 0, _NEEDING)
                self._scratch_bytes = scratch_bytes
            if counter_bytes > self._counter_bytes:
                self.clean, self.used = (memory.OnGpu(counter_bytes, counter_bytes, _NEEDING) for _ in range(2))
                self._counter_bytes, self._used_bytes = counter_bytes, 0
            size = self._counter_bytes
            self._counter_bytes = 0  # If this is interrupted, no set is known to be clean.
            with turns.turn() as queued:
                yield Turn(self.clean.address, self._scratch.address, self.used.address, self._used_bytes, queued)
            self.clean, self.used = self.used, self.clean
            self._used_bytes = counter_bytes
            self._counter_bytes = size


_shared = WeakValueDictionary[str, Workspace]()


def shared() -> Workspace:
    """Return the default device's, which lives as long as someone holds it."""
    return _shared.setdefault(repr((device.target(), mx.default_device())), Workspace())
