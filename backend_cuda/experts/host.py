"""Experts in the host's memory: all of them, or the most recently used, with the rest read from disk on demand."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from tqdm import tqdm

from backend_cuda.experts.files import Span
from backend_cuda.runtime.counters import count

_READERS = 16
_PARTS_PER_READ = 3
_LOADED_AT_ONCE = 16


class HostTier:
    """``spans[key]`` gives the parts of one expert. ``parts[p][homes[key]]`` then holds part ``p`` of it."""

    def __init__(self, spans: Sequence[Sequence[Span]], slots: int, allocate: Callable[[int], np.ndarray]) -> None:
        self._spans, self.slots, self.is_complete = spans, slots, slots >= len(spans)
        sizes = [slots * span.size for span in spans[0]]
        *parts, table = np.split(allocate(sum(sizes) + 4 * len(spans)), np.cumsum(sizes))
        self.parts, self.homes = [part.reshape(slots, -1) for part in parts], table.view(np.uint32)
        # An expert that is needed now must not queue behind those that are only expected.
        self._readers, self._early_readers = (ThreadPoolExecutor(_READERS, "edge0-read") for _ in range(2))
        self._urgent = threading.Lock()
        self._held: OrderedDict[int, list[Future[None]]] = OrderedDict()  # Least recently used first.
        self._free, self._expected = list(range(slots)), set[int]()
        self.homes[:] = np.arange(len(spans)) % slots
        if self.is_complete:
            self._load()

    def _load(self) -> None:
        def read(keys: range) -> None:
            for part in range(len(self.parts)):
                for key in keys:
                    self._read(key, key, [part])
            self._confirm(keys)

        keys = range(len(self._spans))
        batches = [keys[start : start + _LOADED_AT_ONCE] for start in keys[::_LOADED_AT_ONCE]]
        try:
            list(tqdm(self._readers.map(read, batches), "Loading experts", len(batches), leave=False, delay=2))
        finally:
            self._readers.shutdown(cancel_futures=True)

    def _read(self, key: int, slot: int, parts: Iterable[int]) -> None:
        for part in parts:
            shard, start, _ = self._spans[key][part]
            shard.read(start, self.parts[part][slot], forget=not self.is_complete)

    def _read_early(self, key: int, slot: int, parts: Iterable[int]) -> None:
        with self._urgent:  # `require` holds it while its own reads are under way.
            pass
        self._read(key, slot, parts)

    def _confirm(self, keys: Iterable[int]) -> None:
        for shard in {span.shard for key in keys for span in self._spans[key]}:
            shard.confirm()

    def copy(self, keys: Sequence[int], part: int) -> np.ndarray:
        """Return one part of some experts, a row for each, and leave the slots as they are."""
        if self.is_complete:
            return self.parts[part][list(keys)]
        rows = np.empty((len(keys), self.parts[part].shape[1]), np.uint8)
        for key, row in zip(keys, rows, strict=True):
            shard, start, _ = self._spans[key][part]
            shard.read(start, row, forget=True)
        self._confirm(keys)
        return rows

    def expect(self, keys: Sequence[int], instead_of: range) -> None:
        """Start reading experts, as far as there is room beside those that are still expected."""
        if self.is_complete:
            return
        self._expected.difference_update(instead_of)
        for key in keys:
            if len(self._expected) >= self.slots:
                return
            self._expected.add(key)
            self._start(key, self._expected, early=True)

    def require(self, keys: Sequence[int]) -> None:
        """Return once the experts are in memory. They stay until the next call."""
        wanted, began = set(keys), time.perf_counter()
        self._expected -= wanted
        missing = wanted - self._held.keys()
        for key in wanted:
            self._start(key, wanted, early=False)
        with self._urgent:
            wait([read for key in missing for read in self._held[key]])
        for key in wanted:
            wait(self._held[key])
            if failure := next(filter(None, (read.exception() for read in self._held[key])), None):
                for each in list(self._held):  # Reads ahead may have failed too, and the fault may pass.
                    self._release(each)
                raise failure
        self._confirm(wanted)
        count("experts", "disk stall us", round(1e6 * (time.perf_counter() - began)))

    def _start(self, key: int, kept: set[int], early: bool) -> None:
        if key in self._held:
            return self._held.move_to_end(key)
        if not self._free:
            unexpected = (each for each in self._held if each not in kept and each not in self._expected)
            victim = next(unexpected, None)
            self._release(next(each for each in reversed(self._held) if each not in kept) if victim is None else victim)
        slot = self.homes[key] = self._free.pop()
        parts = range(len(self.parts))
        groups = (parts[start : start + _PARTS_PER_READ] for start in parts[::_PARTS_PER_READ])
        readers, read = (self._early_readers, self._read_early) if early else (self._readers, self._read)
        self._held[key] = [readers.submit(read, key, slot, group) for group in groups]
        count("experts", "disk reads")
        count("experts", "disk bytes", sum(span.size for span in self._spans[key]))

    def _release(self, key: int) -> None:
        wait(self._held[key])
        del self._held[key]
        self._expected.discard(key)
        self._free.append(int(self.homes[key]))
