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
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import positions
from backend_cuda.kv.positions import KVPosition, buffers_of, fields_of

MODULE = "mlx_lm.models.cache"
_UNBATCHED_KV = ("KVCache", "RotatingKVCache", "QuantizedKVCache")
_KV = (*_UNBATCHED_KV, "BatchKVCache", "BatchRotatingKVCache")
_EXPOSING = frozenset({"keys", "values", "__dict__", "__reduce__", "__reduce_ex__", "__getstate__"})

Spec = tuple[tuple[int, ...], mx.Dtype]


class Layer(NamedTuple):
    """What a program must know of one cache. A KV cache has a ``track``, and a ``CacheList`` has ``children``."""

    kind: type
    specs: tuple[Spec | None, ...] = ()
    track: int | None = None
    children: tuple[Any, ...] | None = None
    packing: tuple[int, int] | None = None
    """A quantized cache's group size and bits."""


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
    clock: KVPosition | None


watched: dict[int, _Watch] = {}


def touch(cache: Any, name: str, setting: bool) -> None:
    """Prepare for someone to get or set an attribute of a watched cache."""
    watch = watched[id(cache)]
    if not setting and name == "offset" and watch.session and watch.clock and not watch.clock.track.batch:
        watch.clock.write(fields_of(cache))  # Hand-written loops read it at every step.
    elif setting or name in _EXPOSING or name in fields_of(cache):  # A method or property reports what it reads.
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
    return any(kind.__module__ == MODULE for kind in type(first(value)).__mro__)


def first(caches: Sequence[Any]) -> Any:
    """Return the first cache. Some layers have none."""
    return next((each for each in caches if each is not None), None)


def kinds(caches: Sequence[Any]) -> set[type]:
    return set(map(type, _leaves(caches)))


def checkpoint(caches: Sequence[Any]) -> Callable[[], None]:
    """Return a function that puts the caches back as they are now. Until it is dropped, it holds their buffers."""
    leaves = list(_leaves(caches))

    def exposed(cache: Any) -> positions.Fields:
        _release(id(cache), True)
        return fields_of(cache)

    def copied(fields: positions.Fields) -> Any:
        """A cache assigns into its arrays and its lists."""
        return tree_map(lambda x: x.__copy__() if isinstance(x, mx.array) else x, fields)

    saved = [copied(exposed(cache)) for cache in leaves]

    def rewind() -> None:
        for fields, before in zip(map(exposed, leaves), saved, strict=True):
            fields.clear()
            fields.update(copied(before))

    return rewind


def newest(caches: Sequence[Any], tokens: int) -> list[list[mx.array]]:
    """Return what the last step wrote to each cache, to be read before the next step. Packed rows are left out."""
    found = []
    for cache in _leaves(caches):
        fields = fields_of(cache)
        if watch := watched.get(id(cache)):
            watch.flight.order_before()
        if "bits" not in fields and "keys" in fields:
            end = fields["_idx" if "_idx" in fields else "offset"]
            found.append([mx.contiguous(each[:, :, end - tokens : end]) for each in buffers_of(fields)])
        elif "caches" not in fields:
            found.append(_states(fields))
    mx.eval(found)
    return found


def take_several(caches: Sequence[Any]) -> bool:
    """Say whether a step may add several tokens to these caches, as speculative decoding does."""
    return all(type(each).__name__ in _UNBATCHED_KV and fields_of(each).get("keys") is not None for each in caches)


def session_of(caches: Sequence[Any], tokens: int, rounded: bool) -> "Session":
    """Return the running session of these caches, or else a new one that has not begun."""
    ids = list(map(id, caches))
    watch = watched.get(next((key for key in ids if key != id(None)), 0))
    session = watch.session if watch else None
    return session if session and session.purpose == (ids, tokens, rounded) else Session(caches, tokens, rounded)


def _leaves(caches: Sequence[Any]) -> Iterator[Any]:
    for cache in caches:
        if cache is not None:
            kind = type(cache)
            if kind.__module__ != MODULE or kind.__name__ not in (*_KV, "ArraysCache", "CacheList"):
                raise Unsupported(f"a cache of type {kind.__name__}")
            _release(id(cache), False)
            yield cache
            if kind.__name__ == "CacheList":
                yield from _leaves(fields_of(cache)["caches"])


class Session:
    """A run of steps on one list of caches.

    A step takes ``arrays`` and ``integers()``. The arrays are the KV buffers in order and the ``stacks``, which the
    step returns anew, and then the shifts and firsts of each batched track. The integers are each track's.

    Each step adds ``tokens`` to every sequence. If it is ``rounded``, one program serves batches of several sizes: the
    last sequence is computed again, up to a power of two. KV buffers do not hold those repeats.
    """

    def __init__(self, caches: Sequence[Any], tokens: int = 1, rounded: bool = False) -> None:
        leaves = list(_leaves(caches))
        if len(set(map(id, leaves))) < len(leaves):
            raise Unsupported("a cache that several layers share")
        self.purpose, self.tokens = (list(map(id, caches)), tokens, rounded), tokens
        sizes = {len(x) if x.ndim else 0 for cache in leaves for x in _arrays(fields_of(cache))}
        self.sequences = max(sizes, default=1)
        self._rounded = rounded and len(sizes) == 1 and not any(type(x).__name__ in _UNBATCHED_KV for x in leaves)
        self.repeats = positions.rounded_up(self.sequences) - self.sequences if self._rounded else 0
        self._clocks: list[KVPosition] = []
        self._members: list[tuple[Any, KVPosition | None, tuple[Spec | None, ...]]] = []
        self._flight: _Flight | None = None
        self.arrays: list[mx.array] = []
        vectors = positions.read_vectors(leaves)
        self.layers = tuple(self._describe(cache, vectors) for cache in caches)
        self.tracks = tuple(clock.track for clock in self._clocks)
        self.stacks = Counter(spec for _, clock, specs in self._members for spec in specs if spec and not clock)
        """How many recurrent states have each shape and dtype. MLX's time per launch is quadratic in its outputs."""
        self._buffers = sum(len(specs) for _, clock, specs in self._members if clock)
        self.signature = repr((self.layers, self.tracks))
        """Equal for sessions that one program can serve. Text, because Python remembers its hash."""

    def _describe(self, cache: Any, vectors: dict[int, tuple[int, ...]]) -> Layer | None:
        if cache is None:
            return None
        kind, fields, reference = type(cache), fields_of(cache), weakref.ref(cache)
        if any(map(callable, fields.values())):
            raise Unsupported("a cache with a method of its own")
        if kind.__name__ in _KV:
            clock = positions.read_position(cache, vectors, self.tokens, self._rounded, id(cache) in watched)
            return self._describe_kv(cache, clock)
        if kind.__name__ == "CacheList":
            self._members.append((reference, None, ()))
            return Layer(kind, children=tuple(self._describe(child, vectors) for child in fields["caches"]))
        # Padding that is not positive masks nothing, now or later, so steps need not count it down.
        if fields.get("lengths") is not None or max(vectors.get(id(fields.get("left_padding")), [0])) > 0:
            raise Unsupported("a recurrent cache that is still in its padding")
        if not all(isinstance(x, mx.array) for x in _states(fields)):
            raise Unsupported("a recurrent cache that holds more than arrays")
        states = tuple(x if x is None else (self.padded(x).shape, x.dtype) for x in fields["cache"])
        self._members.append((reference, None, states))
        return Layer(kind, states)

    def _describe_kv(self, cache: Any, clock: KVPosition) -> Layer:
        fields, (capacity, _, _, batch, _) = fields_of(cache), clock.track
        packing = (fields["group_size"], fields["bits"]) if "bits" in fields else None
        if packing and packing[1] not in (2, 4, 8):
            raise Unsupported("a quantized cache of other than 2, 4 or 8 bits")
        if clock not in self._clocks:
            self._clocks.append(clock)
        track = self._clocks.index(clock)
        specs = tuple(((batch or len(x), x.shape[1], capacity, x.shape[3]), x.dtype) for x in buffers_of(fields))
        self._members.append((weakref.ref(cache), self._clocks[track], specs))
        return Layer(type(cache), specs, track, packing=packing)

    def padded(self, x: mx.array) -> mx.array:
        """Repeat the last sequence's part of ``x``."""
        return mx.concatenate([x, mx.broadcast_to(x[-1:], (self.repeats, *x.shape[1:]))]) if self.repeats else x

    def unpadded(self, x: mx.array) -> mx.array:
        return x[: self.sequences] if self.repeats else x

    def slots(self, count: int) -> list[int]:
        """Return the slots of ``count`` arrays that follow the session's own."""
        first = self._buffers + len(self.stacks) + sum(2 for track in self.tracks if track.batch)
        return list(range(first, first + count))

    @property
    def position(self) -> int | None:
        """The tokens that the first KV cache has seen."""
        return self._clocks[0].offset if self._clocks else None

    def integers(self) -> list[int]:
        return [n for clock in self._clocks for n in clock.integers()]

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
            key, fields = id(cache), fields_of(cache)
            if watch := watched.get(key):
                watch.flight.order_before(stream)
            if clock and not (watch and buffers_of(fields)[0].shape[2] == clock.track.capacity):
                positions.set_buffers(fields, [positions.copied(buffer, clock) for buffer in buffers_of(fields)])
            self.arrays += buffers_of(fields) if clock else ()
            states += map(self.padded, _states(fields))
            watched[key] = _Watch(weakref.ref(cache, partial(_died, key)), flight, self, clock)
        self.arrays += stacked(states)
        vectors = (each for clock in self._clocks if clock.track.batch for each in (clock.shifts, clock.firsts))
        self.arrays += (mx.array(each + each[-1:] * self.repeats) for each in vectors)
        return flight

    def advance(self, arrays: Sequence[mx.array], results: list[mx.array]) -> None:
        """Take the caches' new arrays from a step that returned ``results``."""
        assert self._flight
        self.arrays[: len(arrays)], self._flight.results = arrays, results
        if False in [clock.advance() for clock in self._clocks]:
            self.end()

    def end(self) -> None:
        """Write arrays and counters back to the caches that still exist."""
        members, arrays, self._members, self.arrays = self._members, self.arrays, [], []
        buffers, rows, states = iter(arrays), unstacked(self.stacks, arrays[self._buffers :]), []
        for reference, clock, specs in members:
            own = [spec and (next(buffers) if clock else self.unpadded(next(rows[spec]))) for spec in specs]
            if (cache := reference()) is None:
                continue
            fields, watched[id(cache)].session = fields_of(cache), None
            if clock:
                positions.set_buffers(fields, own)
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


def _arrays(fields: dict[str, Any]) -> list[mx.array]:
    found = buffers_of(fields) if fields.get("keys") is not None else _states(fields)
    return [x for x in found if isinstance(x, mx.array)]


def _states(fields: dict[str, Any]) -> list[mx.array]:
    return [x for x in fields.get("cache", ()) if x is not None]
