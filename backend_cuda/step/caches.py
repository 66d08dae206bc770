"""mlx-lm's caches while compiled steps run on them.

A :class:`Session` reads a list of caches once, and then keeps their arrays and counters itself, so a step costs nothing
per layer. The shim reports every access to a cache to :func:`touch`, which first writes everything back.

Steps write into KV buffers in place, which is safe only while nothing else can see them. So a session copies each
buffer unless it made that buffer, and nobody has asked the cache for it since.
"""

import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.ops.numbers import on_device
from backend_cuda.step.graph import Unsupported

SMALLEST_CAPACITY = 1024
"""Capacities are this times a power of two."""

_MODULE = "mlx_lm.models.cache"
_KV = ("KVCache", "RotatingKVCache", "BatchKVCache", "BatchRotatingKVCache")
_EXPOSING = frozenset({"keys", "values", "__dict__", "__reduce__", "__reduce_ex__", "__getstate__"})

Spec = tuple[tuple[int, ...], mx.Dtype]


class Track(NamedTuple):
    """What a program must know of KV caches that move together."""

    capacity: int
    window: int | None
    keep: int
    batch: int | None
    """``None`` unless each sequence has its own offset."""


class Layer(NamedTuple):
    """What a program must know of one cache. A KV cache has a ``track``, and a ``CacheList`` has ``children``."""

    kind: type
    specs: tuple[Spec | None, ...] = ()
    track: int | None = None
    children: tuple[Any, ...] | None = None


@dataclass
class _Clock:
    """Where KV caches stand: the tokens they have seen, padding included, and the row after the newest."""

    track: Track
    offset: int
    index: int
    shifts: tuple[int, ...] = ()
    """Each sequence's own offset, less ``offset``."""
    firsts: tuple[int, ...] = ()
    """The tokens of padding that each sequence began with."""

    @property
    def used(self) -> int:
        return min(self.offset, self.track.capacity)

    @property
    def position(self) -> int:
        return self.track.keep if self.index == self.track.window else self.index

    def write(self, fields: dict[str, Any]) -> None:
        if self.track.window or self.track.batch:
            fields["_idx"] = self.index
        if not self.track.batch:
            fields["offset"] = self.offset
            return
        fields["offset"] = mx.array([self.offset + shift for shift in self.shifts])
        fields["left_padding"] = mx.array([first - self.offset + self.used for first in self.firsts])
        if self.track.window:
            fields["_offset"], fields["rotated"] = self.offset, self.offset > self.index


@dataclass
class _Flight:
    """The results of a session's last step. Once they are computed, so are its writes, of which MLX knows nothing."""

    stream: Any = None
    results: list[mx.array] = field(default_factory=list)

    def order_before(self, stream: Any = None) -> None:
        if stream is None or (self.results and stream != self.stream):
            mx.eval(self.results)


@dataclass
class _Watch:
    """A cache that a session has begun on, and whose buffers nobody else has seen."""

    reference: Any
    flight: _Flight
    session: "Session | None"
    clock: _Clock | None


watched: dict[int, _Watch] = {}


def touch(cache: Any, name: str, setting: bool) -> None:
    """Prepare for someone to get or set an attribute of a watched cache."""
    watch = watched[id(cache)]
    if not setting and name == "offset" and watch.session and watch.clock and not watch.clock.track.batch:
        watch.clock.write(_fields(cache))  # Hand-written loops read it at every step.
    elif setting or name in _EXPOSING or name in _fields(cache):  # A method or property reports what it reads.
        _release(id(cache), name in _EXPOSING)


def release_all() -> None:
    """Write every session back, and give up every buffer."""
    for key in list(watched):
        _release(key, True)


def _release(key: int, exposed: bool, wait: bool = True) -> None:
    if (watch := watched.get(key)) is None:
        return
    if watch.session:
        watch.session.end()
    if exposed:
        watched.pop(key, None)
        if wait:
            watch.flight.order_before()


def is_caches(value: Sequence[Any]) -> bool:
    """Say whether a list holds mlx-lm's caches."""
    first = next((each for each in value if each is not None), None)
    return any(kind.__module__ == _MODULE for kind in type(first).__mro__)


def session_of(caches: Sequence[Any]) -> "Session":
    """Return the running session of these caches, or else a new one that has not begun."""
    ids = list(map(id, caches))
    watch = watched.get(next((key for key in ids if key != id(None)), 0))
    return watch.session if watch and watch.session and watch.session.ids == ids else Session(caches)


def _fields(cache: Any) -> dict[str, Any]:
    return object.__getattribute__(cache, "__dict__")


def _leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        if cache is not None:
            kind = type(cache)
            if kind.__module__ != _MODULE or kind.__name__ not in (*_KV, "ArraysCache", "CacheList"):
                raise Unsupported(f"a cache of type {kind.__name__}")
            _release(id(cache), False)
            yield cache
            if kind.__name__ == "CacheList":
                yield from _leaves(_fields(cache)["caches"])


def _read_vectors(caches: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    """Return the values of the caches' offsets and paddings by the arrays' ids, waiting for the device once."""
    found = (_fields(cache).get(name) for cache in caches for name in ("offset", "left_padding"))
    arrays = [each for each in found if isinstance(each, mx.array)]
    if any(each.ndim != 1 for each in arrays):
        raise Unsupported("a cache whose offset is not a number or a vector")
    values = iter(mx.concatenate(arrays).tolist() if arrays else ())
    return {id(each): tuple(islice(values, each.size)) for each in arrays}


def _read_clock(cache: Any, vectors: dict[int, tuple[int, ...]]) -> _Clock:
    fields, batched = _fields(cache), type(cache).__name__.startswith("Batch")
    if fields["keys"] is None:
        raise Unsupported("an empty cache")
    if fields.get("_lengths") is not None or fields.get("_right_padding") is not None:
        raise Unsupported("a cache that is padded on the right")
    offset = fields.get("_offset", fields["_idx"]) if batched else fields["offset"]
    window, keep, index = fields.get("max_size"), fields.get("keep", 0), fields.get("_idx", offset)
    if type(offset) is not int or fields["keys"].ndim != 4 or fields["keys"].shape[:3] != fields["values"].shape[:3]:
        raise Unsupported("a cache in an unexpected state")
    rows = stored = fields["keys"].shape[2]
    if window and offset >= window:
        index = window if rows > window else index  # A prefill leaves extra rows, which the next step drops.
        sound = rows >= window > keep and keep <= index <= window
        sound &= not batched or index == window or fields["rotated"]
    else:
        stored = offset
        sound = index == offset <= rows <= (window or rows) and not fields.get("rotated")
    if not sound:
        raise Unsupported("a cache in an unexpected state")
    capacity = SMALLEST_CAPACITY << (offset // SMALLEST_CAPACITY).bit_length()
    if id(cache) in watched:  # A trim does not shrink the buffer.
        capacity = max(capacity, rows)
    track = Track(min(capacity, window or capacity), window, keep, len(fields["keys"]) if batched else None)
    if not batched:
        return _Clock(track, offset, index)
    shifts = tuple(each - offset for each in vectors[id(fields["offset"])])
    firsts = tuple(each + offset - stored for each in vectors[id(fields["left_padding"])])
    return _Clock(track, offset, index, shifts, firsts)


def _copied(buffer: mx.array, clock: _Clock) -> mx.array:
    """Return a new buffer of the clock's capacity. A concatenation never shares its memory."""
    (batch, heads, rows, width), (capacity, _, keep, _) = buffer.shape, clock.track
    if clock.used == capacity:
        return mx.concatenate([buffer[:, :, :keep], buffer[:, :, rows - capacity + keep :]], axis=2)
    unused = mx.broadcast_to(on_device(0.0, buffer.dtype), (batch, heads, capacity - clock.used, width))
    return mx.concatenate([buffer[:, :, : clock.used], unused], axis=2)


class Session:
    """A run of steps on one list of caches.

    A step takes ``arrays`` and ``integers()``. The arrays are the KV buffers in order and the ``stacks``, which the
    step returns anew, and then the shifts and firsts of each batched track. The integers are each track's offset,
    position and length.
    """

    def __init__(self, caches: Sequence[Any]) -> None:
        leaves = list(_leaves(caches))
        if len(set(map(id, leaves))) < len(leaves):
            raise Unsupported("a cache that several layers share")
        self.ids = list(map(id, caches))
        self._clocks: list[_Clock] = []
        self._members: list[tuple[Any, _Clock | None, tuple[Spec | None, ...]]] = []
        self._flight: _Flight | None = None
        self.arrays: list[mx.array] = []
        vectors = _read_vectors(leaves)
        self.layers = tuple(self._describe(cache, vectors) for cache in caches)
        self.tracks = tuple(clock.track for clock in self._clocks)
        self.stacks = Counter(spec for _, _, specs in self._members for spec in specs if spec)
        """How many recurrent states have each shape and dtype. MLX's time per launch is quadratic in its outputs."""
        self._buffers = sum(2 for _, clock, _ in self._members if clock)
        self.signature = repr((self.layers, self.tracks))
        """Equal for sessions that one program can serve. Text, because Python remembers its hash."""

    def _describe(self, cache: Any, vectors: dict[int, tuple[int, ...]]) -> Layer | None:
        if cache is None:
            return None
        kind, fields, reference = type(cache), _fields(cache), weakref.ref(cache)
        if kind.__name__ in _KV:
            if (clock := _read_clock(cache, vectors)) not in self._clocks:
                self._clocks.append(clock)
            track, buffers = self._clocks.index(clock), (fields["keys"], fields["values"])
            self._members.append((reference, self._clocks[track], ()))
            return Layer(
                kind, tuple(((*x.shape[:2], clock.track.capacity, x.shape[3]), x.dtype) for x in buffers), track
            )
        if kind.__name__ == "CacheList":
            self._members.append((reference, None, ()))
            return Layer(kind, children=tuple(self._describe(child, vectors) for child in fields["caches"]))
        # Padding that is not positive masks nothing, now or later, so steps need not count it down.
        if fields.get("lengths") is not None or max(vectors.get(id(fields.get("left_padding")), [0])) > 0:
            raise Unsupported("a recurrent cache that is still in its padding")
        if not all(isinstance(x, mx.array) for x in _states(fields)):
            raise Unsupported("a recurrent cache that holds more than arrays")
        specs = tuple(x if x is None else (x.shape, x.dtype) for x in fields["cache"])
        self._members.append((reference, None, specs))
        return Layer(kind, specs)

    @property
    def batch(self) -> int:
        return max((spec[0][0] for layer in flat(self.layers) for spec in layer.specs if spec and spec[0]), default=1)

    def slots(self, count: int) -> list[int]:
        """Return the slots of ``count`` arrays that follow the session's own."""
        first = self._buffers + len(self.stacks) + sum(2 for track in self.tracks if track.batch)
        return list(range(first, first + count))

    def integers(self) -> list[int]:
        return [n for c in self._clocks for n in (c.offset, c.position, min(c.offset + 1, c.track.capacity))]

    def prepare(self) -> None:
        """Own the caches' buffers, and order the next step after the last."""
        stream = mx.default_stream(mx.default_device())
        if self._flight is None:
            self._flight = self._begin(stream)
        self._flight.order_before(stream)
        self._flight.stream = stream

    def _begin(self, stream: Any) -> _Flight:
        flight, states = _Flight(stream), list[mx.array]()
        for reference, clock, _ in self._members:
            cache = reference()
            key, fields = id(cache), _fields(cache)
            if watch := watched.get(key):
                watch.flight.order_before(stream)
            if clock and not (watch and fields["keys"].shape[2] == clock.track.capacity):
                fields["keys"], fields["values"] = _copied(fields["keys"], clock), _copied(fields["values"], clock)
            self.arrays += (fields["keys"], fields["values"]) if clock else ()
            states += _states(fields)
            watched[key] = _Watch(weakref.ref(cache, partial(_died, key)), flight, self, clock)
        self.arrays += stacked(states)
        self.arrays += (mx.array(each) for c in self._clocks if c.track.batch for each in (c.shifts, c.firsts))
        return flight

    def advance(self, arrays: Sequence[mx.array], results: list[mx.array]) -> None:
        """Take the caches' new arrays from a step that returned ``results``."""
        assert self._flight
        self.arrays[: len(arrays)], self._flight.results = arrays, results
        for clock in self._clocks:
            clock.offset, clock.index = clock.offset + 1, clock.position + 1
        if any(clock.offset == clock.track.capacity != clock.track.window for clock in self._clocks):
            self.end()

    def end(self) -> None:
        """Write arrays and counters back to the caches that still exist."""
        members, arrays, self._members, self.arrays = self._members, self.arrays, [], []
        buffers, rows, states = iter(arrays), unstacked(self.stacks, arrays[self._buffers :]), []
        for reference, clock, specs in members:
            own = [next(buffers), next(buffers)] if clock else [spec and next(rows[spec]) for spec in specs]
            if (cache := reference()) is None:
                continue
            fields, watched[id(cache)].session = _fields(cache), None
            if clock:
                fields["keys"], fields["values"] = own
                clock.write(fields)
            elif specs:
                fields["cache"][:] = own
                states += own
        mx.async_eval(states)  # Another thread could not evaluate them.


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


def flat(layers: Sequence[Layer | None]) -> Iterator[Layer]:
    """Return the layers that hold arrays, in order."""
    for layer in filter(None, layers):
        yield from [layer] if layer.children is None else flat(layer.children)


def _died(key: int, _reference: Any, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if not exiting():  # By then this module may have been emptied.
        _release(key, True, wait=False)


def _states(fields: dict[str, Any]) -> list[mx.array]:
    return [x for x in fields.get("cache", ()) if x is not None]
