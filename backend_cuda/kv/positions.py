"""Where mlx-lm's KV caches stand, and the buffers of fixed capacity that steps keep them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.ops.numbers import on_device

SMALLEST_CAPACITY = 1024
"""Capacities are this times a power of two."""

Fields = dict[str, Any]
"""A cache's attributes, by name."""


class KVGroup(NamedTuple):
    """What a program must know of KV caches that move together."""

    capacity: int
    window: int | None
    keep: int
    batch: int | None
    """The sequences that a step computes. ``None`` unless each has its own offset."""
    tokens: int
    """The rows that a step adds."""


@dataclass
class KVPosition:
    """Where KV caches stand: the tokens they have seen, padding included, and the row after the newest."""

    track: KVGroup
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

    def integers(self) -> tuple[int, ...]:
        """Return the next step's offset, position and length, and the sequences that exist."""
        length = min(self.offset + self.track.tokens, self.track.capacity)
        return self.offset, self.position, length, len(self.shifts)

    def advance(self) -> bool:
        """Count a step, and say whether the buffers have room for another."""
        capacity, window, _, _, tokens = self.track
        self.offset, self.index = self.offset + tokens, self.position + tokens
        return self.offset + tokens <= capacity or (capacity == window and tokens == 1)

    def write(self, fields: Fields) -> None:
        if self.track.window or self.track.batch:
            fields["_idx"] = self.index
        if not self.track.batch:
            fields["offset"] = self.offset
            return
        fields["offset"] = mx.array([self.offset + shift for shift in self.shifts])
        fields["left_padding"] = mx.array([first - self.offset + self.used for first in self.firsts])
        if self.track.window:
            fields["_offset"], fields["rotated"] = self.offset, self.offset > self.index


def rounded_up(batch: int) -> int:
    return 1 << (batch - 1).bit_length()


def fields_of(cache: Any) -> Fields:
    """Return a cache's attributes, unseen by the shim."""
    return object.__getattribute__(cache, "__dict__")


def buffers_of(fields: Fields) -> list[mx.array]:
    """Return the keys, then the values. A quantized cache has three arrays for each."""
    return [*fields["keys"], *fields["values"]] if "bits" in fields else [fields["keys"], fields["values"]]


def set_buffers(fields: Fields, buffers: Sequence[mx.array]) -> None:
    fields["keys"], fields["values"] = (tuple(buffers[:3]), tuple(buffers[3:])) if "bits" in fields else buffers


def read_vectors(caches: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    """Return the values of the caches' offsets and paddings by the arrays' ids, waiting for the device once."""
    found = (fields_of(cache).get(name) for cache in caches for name in ("offset", "left_padding"))
    arrays = [each for each in found if isinstance(each, mx.array)]
    if any(each.ndim != 1 for each in arrays):
        raise Unsupported("a cache whose offset is not a number or a vector")
    values = iter(mx.concatenate(arrays).tolist() if arrays else ())
    return {id(each): tuple(islice(values, each.size)) for each in arrays}


def read_position(
    cache: Any, vectors: dict[int, tuple[int, ...]], tokens: int, rounded: bool, owned: bool
) -> KVPosition:
    """A buffer that is ``owned`` keeps its capacity after a trim. A ``rounded`` batch grows to a power of two."""
    fields, batched = fields_of(cache), type(cache).__name__.startswith("Batch")
    if fields["keys"] is None:
        raise Unsupported("an empty cache")
    if fields.get("_lengths") is not None or fields.get("_right_padding") is not None:
        raise Unsupported("a cache that is padded on the right")
    offset = fields.get("_offset", fields["_idx"]) if batched else fields["offset"]
    index: Any  # Checked below.
    window, keep, index = fields.get("max_size"), fields.get("keep", 0), fields.get("_idx", offset)
    keys, *others = buffers_of(fields)
    if type(offset) is not int or keys.ndim != 4 or any(each.shape[:3] != keys.shape[:3] for each in others):
        raise Unsupported("a cache in an unexpected state")
    if tokens > 1 and window and offset + tokens > window:
        raise Unsupported("several tokens in a full sliding window")
    rows = stored = keys.shape[2]
    if window and offset >= window:
        index = window if rows > window else index  # A prefill leaves extra rows, which the next step drops.
        sound = rows >= window > keep and keep <= index <= window
        sound &= not batched or index == window or fields["rotated"]
    else:
        stored = offset
        sound = index == offset <= rows <= (window or rows) and not fields.get("rotated")
    if not sound:
        raise Unsupported("a cache in an unexpected state")
    capacity = SMALLEST_CAPACITY << ((offset + tokens - 1) // SMALLEST_CAPACITY).bit_length()
    capacity = max(capacity, rows * owned)
    batch = rounded_up(len(keys)) if rounded else len(keys)
    track = KVGroup(min(capacity, window or capacity), window, keep, batch if batched else None, tokens)
    if not batched:
        return KVPosition(track, offset, index)
    shifts = tuple(each - offset for each in vectors[id(fields["offset"])])
    firsts = tuple(each + offset - stored for each in vectors[id(fields["left_padding"])])
    return KVPosition(track, offset, index, shifts, firsts)


def copied(buffer: mx.array, clock: KVPosition) -> mx.array:
    """Return a new buffer of the clock's capacity. A concatenation never shares its memory."""
    (batch, heads, rows, width), (capacity, _, keep, *_) = buffer.shape, clock.track
    if clock.used == capacity:
        return mx.concatenate([buffer[:, :, :keep], buffer[:, :, rows - capacity + keep :]], axis=2)
    unused = mx.broadcast_to(on_device(0.0, buffer.dtype), (batch, heads, capacity - clock.used, width))
    return mx.concatenate([buffer[:, :, : clock.used], unused], axis=2)
