"""Where mlx-lm's KV caches stand, and the buffers of fixed capacity that programs keep them in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.ops.numbers import on_device

SMALLEST_CAPACITY = 1024
"""Capacities are this times a power of two."""

UNEXPECTED = "a cache in an unexpected state"

Fields = dict[str, Any]
"""A cache's attributes, by name."""
Vectors = dict[tuple[int, str], tuple[int, ...]]
"""Arrays of integers, by the id of a cache's fields and their name."""


class KVGroup(NamedTuple):
    """What a program must know of KV caches that move together."""

    window: int | None
    keep: int
    batch: int | None
    """The sequences that a step computes. ``None`` unless each has its own offset."""
    tokens: int
    """The rows that a step adds."""
    chunk: int | None = None
    """The most earlier tokens that a call sees of a chunked cache."""

    def limited(self, capacity: int) -> int:
        """A chunked cache's buffers have some rows to spare. Its trimmed rows are dropped only once those run out."""
        limit = self.chunk + SMALLEST_CAPACITY if self.chunk else self.window
        return min(capacity, limit or capacity)


@dataclass
class KVPosition:
    """Where KV caches stand: the tokens they have seen, padding included, and the row after the newest."""

    group: KVGroup
    capacity: int
    offset: int
    index: int
    shifts: tuple[int, ...] = ()
    """Each sequence's own offset, less ``offset``."""
    firsts: tuple[int, ...] = ()
    """The tokens of padding that each sequence began with."""
    skipped: int = 0
    """The first rows of a chunked cache's own buffers, which its next call trims. ``index`` does not count them."""

    @property
    def extent(self) -> int:
        """The rows that the buffers would hold if none were used twice."""
        return self.index if self.group.chunk else self.offset

    @property
    def used(self) -> int:
        return min(self.extent, self.capacity)

    def trimmed(self, rows: int) -> int:
        """Return how many of its first rows a chunked cache gives up, at a call that finds it with ``rows``."""
        return max(rows - self.group.chunk, 0) if self.group.chunk else 0

    @property
    def first_row(self) -> int:
        """The first that the caches still have, after a step."""
        return self.trimmed(self.index - self.group.tokens)

    @property
    def next_row(self) -> int:
        return self.group.keep if self.index == self.group.window else self.index

    def spans(self, buffer: mx.array) -> list[slice]:
        """Return the rows of a cache's own buffer that are in use. A prompt leaves more than a window holds."""
        if self.used < self.capacity:
            return [slice(self.skipped, self.skipped + self.used)]
        keep = self.group.keep
        return [slice(keep), slice(buffer.shape[2] - self.capacity + keep, None)]

    def integers(self) -> tuple[int, ...]:
        """Return the next step's offset, first new row and length, the sequences that exist, and the rows it sees."""
        length = min(self.extent + self.group.tokens, self.capacity)
        return self.offset, self.next_row, length, len(self.shifts), length - self.trimmed(self.index)

    def advance(self) -> bool:
        """Count a step, and say whether the buffers have room for another."""
        window, tokens = self.group.window, self.group.tokens
        self.index = self.next_row + tokens
        self.offset += tokens
        return self.extent + tokens <= self.capacity or (self.capacity == window and tokens == 1)

    def write(self, fields: Fields) -> None:
        self.write_counters(fields, self.used - self.first_row, rotated=self.offset > self.index)

    def write_counters(self, fields: Fields, rows: int, rotated: bool) -> None:
        """``rows`` of the cache's buffers are in use."""
        if self.group.window or self.group.batch:
            fields["_idx"] = self.index
        if self.group.chunk:
            fields["start_position"] = self.offset - rows
        if not self.group.batch:
            fields["offset"] = self.offset
            return
        fields["offset"] = mx.array([self.offset + shift for shift in self.shifts])
        fields["left_padding"] = mx.array([first - self.offset + rows for first in self.firsts])
        if self.group.window:
            fields["_offset"], fields["rotated"] = self.offset, rotated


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


def read_vectors(caches: Sequence[Any]) -> Vectors:
    """Return the values of the caches' offsets and paddings, waiting for the device once."""
    arrays = {}
    for cache in caches:
        fields = fields_of(cache)
        padding = getattr(cache, "left_padding", None) if "cache" in fields else fields.get("left_padding")
        for name, value in (("offset", fields.get("offset")), ("left_padding", padding)):
            if isinstance(value, mx.array):
                arrays[id(fields), name] = value
    if any(each.ndim != 1 for each in arrays.values()):
        raise Unsupported("a cache whose offset is not a number or a vector")
    values = iter(mx.concatenate(list(arrays.values())).tolist() if arrays else ())
    return {key: tuple(islice(values, each.size)) for key, each in arrays.items()}


def is_batched(fields: Fields) -> bool:
    return "left_padding" in fields


def read_counters(fields: Fields) -> tuple[int, int]:
    """Return the tokens that a KV cache has seen, padding included, and the row after the newest."""
    if fields.get("_lengths") is not None or fields.get("_right_padding") is not None:
        raise Unsupported("a cache that is padded on the right")
    offset = fields.get("_offset", fields["_idx"]) if is_batched(fields) else fields["offset"]
    if type(offset) is not int:
        raise Unsupported(UNEXPECTED)
    return offset, end_row(fields)


def end_row(fields: Fields) -> int:
    """Return the row after the newest."""
    return fields["_idx"] if "_idx" in fields else fields["offset"] - fields.get("start_position", 0)


def read_chunk(fields: Fields) -> tuple[int | None, int]:
    """Return a chunked cache's size, and the rows that its next call trims."""
    if "start_position" not in fields:
        return None, 0
    chunk, rows = fields["chunk_size"], end_row(fields)
    if type(chunk) is not int or type(rows) is not int or chunk < 1 or rows < 0:
        raise Unsupported(UNEXPECTED)
    return chunk, max(rows - chunk, 0)


def read_padding(fields: Fields, vectors: Vectors, offset: int, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shifts and firsts of a cache that has ``rows`` in use."""
    if not is_batched(fields):
        return (), ()
    shifts = tuple(each - offset for each in vectors[id(fields), "offset"])
    firsts = tuple(each + offset - rows for each in vectors[id(fields), "left_padding"])
    return shifts, firsts


def capacity_for(rows: int) -> int:
    return SMALLEST_CAPACITY << ((rows - 1) // SMALLEST_CAPACITY).bit_length()


def read_position(cache: Any, vectors: Vectors, tokens: int, rounded: bool) -> KVPosition:
    """A buffer keeps its capacity after a trim. A ``rounded`` batch grows to a power of two."""
    fields = fields_of(cache)
    if fields["keys"] is None:
        raise Unsupported("an empty cache")
    offset, index = read_counters(fields)
    window, keep = fields.get("max_size"), fields.get("keep", 0)
    chunk, skipped = read_chunk(fields)
    keys, *others = buffers_of(fields)
    if keys.ndim != 4 or any(each.shape[:3] != keys.shape[:3] for each in others):
        raise Unsupported(UNEXPECTED)
    if tokens > 1 and window and offset + tokens > window:
        raise Unsupported("several tokens in a full sliding window")
    rows = stored = keys.shape[2]
    if window and offset >= window:
        index = window if rows > window else index  # A prompt leaves extra rows, which the next step drops.
        is_sound = rows >= window > keep and keep <= index <= window
        is_sound &= not is_batched(fields) or index == window or fields["rotated"]
    elif chunk:
        is_sound = index <= rows
        index -= skipped
    else:
        stored = offset
        is_sound = index == offset <= rows <= (window or rows) and not fields.get("rotated")
    if not is_sound:
        raise Unsupported(UNEXPECTED)
    capacity = capacity_for((index if chunk else offset) + tokens)
    if rows == rounded_up(rows):
        capacity = max(capacity, rows)
    batch = rounded_up(len(keys)) if rounded else len(keys)
    group = KVGroup(window, keep, batch if is_batched(fields) else None, tokens, chunk)
    shifts, firsts = read_padding(fields, vectors, offset, stored)
    return KVPosition(group, group.limited(capacity), offset, index, shifts, firsts, skipped)


def copied(buffer: mx.array, spans: Sequence[slice], capacity: int) -> mx.array:
    """Return a new buffer that starts with those rows. A concatenation never shares its memory."""
    batch, heads, _, width = buffer.shape
    parts = [buffer[:, :, span] for span in spans]
    if unused := capacity - sum(part.shape[2] for part in parts):
        parts.append(mx.broadcast_to(on_device(0.0, buffer.dtype), (batch, heads, unused, width)))
    return mx.concatenate(parts, axis=2)
