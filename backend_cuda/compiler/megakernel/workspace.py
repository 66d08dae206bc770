"""The counters and the scratch buffer of a launch, in memory that we allocate.

An output of MLX may reuse a buffer that the host has freed. On WSL and Jetson that is pinned RAM, and polling a counter
across the bus makes a step a hundred times slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import mlx.core as mx

from backend_cuda.runtime import device, memory, turns

_NEEDING = "the step's buffers"


class Workspace:
    """All programs on one GPU share it, so their launches take turns. It grows to the largest of them."""

    counters: list[memory.OnGpu]
    """Two sets. The first is all zeros, and the last launch used the second."""

    def __init__(self) -> None:
        self._counter_bytes = self._scratch_bytes = self._used_bytes = 0

    @contextmanager
    def turn(self, counter_bytes: int, scratch_bytes: int) -> Iterator[tuple[list[int], int, list[mx.array]]]:
        """Give the addresses of the counters, the scratch buffer and the used counters, how many bytes of those the
        launch must clear, and a list for an output of the launch, which is then queued.
        """
        with turns.turn.lock:
            if scratch_bytes > self._scratch_bytes:
                self._scratch, self._scratch_bytes = memory.OnGpu(scratch_bytes, 0, _NEEDING), scratch_bytes
            if counter_bytes > self._counter_bytes:
                self.counters = [memory.OnGpu(counter_bytes, counter_bytes, _NEEDING) for _ in range(2)]
                self._counter_bytes, self._used_bytes = counter_bytes, 0
            clean, used = self.counters
            size, self._counter_bytes = self._counter_bytes, 0  # If this is interrupted, no set is known to be clean.
            with turns.turn() as results:
                yield [clean.address, self._scratch.address, used.address], self._used_bytes, results
            self.counters, self._used_bytes, self._counter_bytes = [used, clean], counter_bytes, size


_shared = WeakValueDictionary[str, Workspace]()


def shared() -> Workspace:
    """Return the default device's, which lives as long as someone holds it."""
    return _shared.setdefault(repr((device.target(), mx.default_device())), Workspace())
