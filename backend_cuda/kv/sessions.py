"""mlx-lm's caches while compiled decode steps run on them.

A :class:`Session` reads a list of caches once, and then keeps their arrays and counters itself, so a step costs nothing
per layer. Any access to one of the caches ends it.
"""

import functools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.kv import adapters, layers, positions, watches
from backend_cuda.kv.layers import CacheLayout, Spec, states_of
from backend_cuda.kv.positions import KVPosition, Vectors, buffers_of, fields_of
from backend_cuda.kv.watches import Flight, Watch


class _Member(NamedTuple):
    cache: Callable[[], Any]
    """A weak reference."""
    position: KVPosition | None
    specs: tuple[Spec | None, ...]


def session_of(caches: Sequence[Any], tokens: int, rounded: bool) -> "Session":
    """Return the running session of these caches, or else a new one that has not begun."""
    if not caches:
        return _without_caches(tokens)
    first = layers.first(caches)
    watch = None if first is None else watches.watch_of(first)
    running = getattr(watch and watch.end_session, "__self__", None)
    if running and running.purpose == (list(map(id, caches)), tokens, rounded):
        return running
    return Session(caches, tokens, rounded)


class Session:
    """A run of steps on one list of caches.

    A step takes ``arrays`` and ``integers()``. The arrays are the KV buffers in order and the ``stacks``, which the
    step returns anew, and then the shifts and firsts of each batched group. The integers are each group's.

    Each step adds ``tokens`` to every sequence. If it is ``rounded``, one program serves batches of several sizes: the
    last sequence is computed again, up to a power of two. KV buffers do not hold those repeats.
    """

    def __init__(self, caches: Sequence[Any], tokens: int = 1, rounded: bool = False) -> None:
        leaves = layers.supported_leaves(caches)
        self.purpose = (list(map(id, caches)), tokens, rounded)
        self.tokens = tokens
        batches = {len(x) if x.ndim else 0 for x in layers.arrays_of(caches)}
        is_batched = not any(adapters.layout_of(cache) in adapters.UNBATCHED_KV for cache in leaves)
        self.sequences = max(batches, default=1)
        self._rounded = rounded and len(batches) == 1 and is_batched
        self.repeats = positions.rounded_up(self.sequences) - self.sequences if self._rounded else 0
        self._positions: list[KVPosition] = []
        self._members: list[_Member] = []
        self._flight: Flight | None = None
        self.arrays: list[mx.array] = []
        vectors = positions.read_vectors(leaves)
        self.layouts = tuple(self._describe(cache, vectors) for cache in caches)
        self.groups = tuple(position.group for position in self._positions)
        self.capacities = tuple(position.capacity for position in self._positions)
        recurrent = (member for member in self._members if not member.position)
        self.stacks = Counter(spec for member in recurrent for spec in member.specs if spec)
        """How many recurrent states have each shape and dtype. MLX's time per launch is quadratic in its outputs."""
        self._buffers = sum(len(member.specs) for member in self._members if member.position)
        self.signature = repr((self.layouts, self.groups))
        """Equal for sessions that one program can serve. Text, because Python remembers its hash."""

    def _describe(self, cache: Any, vectors: Vectors) -> CacheLayout | None:
        if cache is None:
            return None
        kind, fields, reference = type(cache), fields_of(cache), weakref.ref(cache)
        layout = adapters.layout_of(cache)
        if layout in adapters.KV:
            position = positions.read_position(cache, vectors, self.tokens, self._rounded)
            return self._describe_kv(cache, position)
        if layout == adapters.Layout.LIST:
            self._members.append(_Member(reference, None, ()))
            return CacheLayout(kind, children=tuple(self._describe(child, vectors) for child in fields["caches"]))
        layers.check_recurrent(cache, vectors)
        states = tuple(x if x is None else (self.padded(x).shape, x.dtype) for x in fields["cache"])
        self._members.append(_Member(reference, None, states))
        return CacheLayout(kind, states, fields=layers.field_names(fields))

    def _describe_kv(self, cache: Any, position: KVPosition) -> CacheLayout:
        fields = fields_of(cache)
        if position not in self._positions:
            self._positions.append(position)
        group = self._positions.index(position)
        batch = position.group.batch
        specs = tuple(((batch or len(x), x.shape[1], 0, x.shape[3]), x.dtype) for x in buffers_of(fields))
        self._members.append(_Member(weakref.ref(cache), self._positions[group], specs))
        return CacheLayout(type(cache), specs, group, None, layers.packing_of(fields), layers.field_names(fields))

    def padded(self, x: mx.array) -> mx.array:
        """Repeat the last sequence's part of ``x``."""
        return mx.concatenate([x, mx.broadcast_to(x[-1:], (self.repeats, *x.shape[1:]))]) if self.repeats else x

    def unpadded(self, x: mx.array) -> mx.array:
        return x[: self.sequences] if self.repeats else x

    @property
    def offset(self) -> int | None:
        """The tokens that the first KV cache has seen."""
        return self._positions[0].offset if self._positions else None

    def integers(self) -> list[int]:
        return [n for position in self._positions for n in position.integers()]

    def prepare(self) -> None:
        """Own the caches' buffers, and order the next step after the last."""
        stream = mx.default_stream(mx.default_device())
        if self._flight is None:
            self._flight = self._begin(stream)
        self._flight.order_before(stream)
        self._flight.stream = stream

    def _begin(self, stream: Any) -> Flight:
        flight, states = Flight(stream), list[mx.array]()
        for i, member in enumerate(self._members):
            cache, position = member.cache(), member.position
            fields = fields_of(cache)
            if watch := watches.watch_of(cache):
                watch.flight.order_before(stream)
            if position:
                is_owned = watches.is_owned(cache)
                buffers = buffers_of(fields)
                if position.skipped or not (is_owned and buffers[0].shape[2] == position.capacity):
                    buffers = [
                        positions.copied(buffer, position.spans(buffer), position.capacity) for buffer in buffers
                    ]
                    positions.set_buffers(fields, buffers)
                self.arrays += buffers
            states += map(self.padded, states_of(fields))
            self._members[i] = member._replace(cache=weakref.ref(cache, self._cache_died))
            watches.watch(cache, Watch(flight, end_session=self.end, position=position))
        self.arrays += stacked(states)
        for position in self._positions:
            if position.group.batch:
                self.arrays += (mx.array(x + x[-1:] * self.repeats) for x in (position.shifts, position.firsts))
        return flight

    def advance(self, arrays: Sequence[mx.array], results: list[mx.array]) -> None:
        """Take the caches' new arrays from a step that returned ``results``."""
        assert self._flight
        self.arrays[: len(arrays)] = arrays
        self._flight.results = results
        have_room = [position.advance() for position in self._positions]
        if not all(have_room):
            self.end()

    def end(self) -> None:
        """Write arrays and counters back to the caches that still exist."""
        members, self._members = self._members, []
        arrays, self.arrays = self.arrays, []
        buffers, rows = iter(arrays), unstacked(self.stacks, arrays[self._buffers :])
        views = []
        for reference, position, specs in members:
            if position:
                own = [next(buffers) for _ in specs]
            else:
                own = [spec and self.unpadded(next(rows[spec])) for spec in specs]
            if (cache := reference()) is None:
                continue
            fields = fields_of(cache)
            fields[watches.ATTRIBUTE].end_session = None
            if position:
                if first_row := position.first_row:
                    own = [buffer[:, :, first_row:] for buffer in own]
                    fields[watches.ATTRIBUTE].is_writable = False
                    views += own
                positions.set_buffers(fields, own)
                position.write(fields)
            elif specs:
                fields["cache"][:] = own
                views += own
        mx.async_eval(views)  # Another thread could not evaluate them.

    def _cache_died(self, _reference: Any, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # By then this module may have been emptied.
            self.end()


class _WithoutCaches(Session):
    """It keeps nothing of a step, so all steps that have no caches share one."""

    def prepare(self) -> None:
        pass

    def advance(self, arrays: Sequence[mx.array], results: list[mx.array]) -> None:
        pass


@functools.cache
def _without_caches(tokens: int) -> Session:
    return _WithoutCaches((), tokens)


def stacked(states: Iterable[mx.array]) -> list[mx.array]:
    """Return one stack for each shape and dtype, in the order in which they first come."""
    groups = defaultdict(list)
    for state in states:
        groups[state.shape, state.dtype].append(state)
    return [mx.stack(group) for group in groups.values()]


def unstacked(specs: Iterable[Spec], stacks: Iterable[mx.array]) -> dict[Spec, Iterator[mx.array]]:
    """Return the rows of each stack."""

    def rows(stack: mx.array) -> Iterator[mx.array]:
        return (stack[i : i + 1].squeeze(0) for i in range(len(stack)))

    return dict(zip(specs, map(rows, stacks), strict=False))
