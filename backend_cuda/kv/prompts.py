"""mlx-lm's caches during one compiled prompt of one sequence.

The program writes the new rows into buffers that have room for them. Afterwards the caches are laid out as their own
methods would have left them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import adapters, layers, positions, watches
from backend_cuda.kv.layers import CacheLayout, Spec, states_of
from backend_cuda.kv.positions import UNEXPECTED, Fields, KVGroup, KVPosition, buffers_of, fields_of
from backend_cuda.kv.watches import Flight, Watch
from backend_cuda.ops.numbers import on_device
from backend_cuda.runtime.launch import ceil_div

SLIDING_STEP = 256
"""A prompt that slides past its window gets buffers of a multiple of this many rows, so that few sizes occur."""


@dataclass
class _Group:
    """KV caches that stand alike. ``after`` is where the prompt leaves them, and has the capacity that it needs."""

    after: KVPosition
    spans: list[slice]
    """The rows that the prompt sees, oldest first."""
    slides: bool
    """Whether the prompt runs past the end of a window or a chunk. The cache then holds just the rows that it saw."""


class PromptSession:
    """A program takes the recurrent states, its own arguments and then the KV buffers, and returns the new states.

    Its integers are the number of tokens, and then each group's offset and first new row.
    """

    def __init__(self, caches: Sequence[Any], tokens: int) -> None:
        self.tokens = tokens
        self._groups: dict[Any, tuple[int, _Group]] = {}
        self._kv: list[tuple[Any, _Group]] = []
        self._recurrent: list[Any] = []
        self._vectors = positions.read_vectors(layers.supported_leaves(caches))
        self.layouts = tuple(map(self._describe, caches))
        self.groups = tuple(group.after.group._replace(tokens=0) for _, group in self._groups.values())
        self.states = [x for cache in self._recurrent for x in states_of(fields_of(cache))]
        if any(x.shape[:1] != (1,) for x in self.states):
            raise Unsupported(UNEXPECTED)
        self.dtypes = tuple(_dtypes(fields_of(cache)) for cache, _ in self._kv) if self.states else None
        """Each KV buffer's type. A state that has widened makes later rows wider than the buffers that hold them.

        With no state, the rows' own type is assumed, so that one program serves both empty and filled caches.
        """
        self.signature = self.layouts, self.groups, self.dtypes
        """Equal for sessions that one program can serve."""

    def _describe(self, cache: Any) -> CacheLayout | None:
        if cache is None:
            return None
        kind, fields = type(cache), fields_of(cache)
        adapter, names = adapters.adapter_of(kind), layers.field_names(fields)
        if adapter.layout in adapters.KV:
            number, group = self._group_of(fields)
            if adapter.prompts_see_kept_rows and group.slides and group.after.group.keep:
                raise Unsupported("a prompt that slides past a window which keeps its first tokens")
            self._kv.append((cache, group))
            return CacheLayout(kind, (), number, None, layers.packing_of(fields), names)
        if adapter.layout == adapters.Layout.LIST:
            return CacheLayout(kind, children=tuple(map(self._describe, fields["caches"])))
        layers.check_recurrent(cache, self._vectors)
        self._recurrent.append(cache)
        return CacheLayout(kind, tuple(x if x is None else (x.shape, x.dtype) for x in fields["cache"]), fields=names)

    def _group_of(self, fields: Fields) -> tuple[int, _Group]:
        offset, index = positions.read_counters(fields)
        window, keep = fields.get("max_size"), fields.get("keep", 0)
        chunk, skipped = positions.read_chunk(fields)
        rows = 0 if fields["keys"] is None else buffers_of(fields)[0].shape[2]
        if index > rows or (index != offset and not (window or chunk)):
            raise Unsupported(UNEXPECTED)
        is_rotated = not chunk and index < min(offset, rows) and fields.get("rotated", True)
        stored = rows if is_rotated else index - skipped
        shifts, firsts = positions.read_padding(fields, self._vectors, offset, stored)
        group = KVGroup(window, keep, len(shifts) or None, self.tokens, chunk)
        key = group, offset, index, stored, shifts, firsts
        if key not in self._groups:
            spans = [slice(keep), slice(index, rows), slice(keep, index)] if is_rotated else [slice(skipped, index)]
            self._groups[key] = len(self._groups), self._plan(group, offset, spans, stored, shifts, firsts)
        return self._groups[key]

    def _plan(
        self,
        group: KVGroup,
        offset: int,
        spans: list[slice],
        stored: int,
        shifts: tuple[int, ...],
        firsts: tuple[int, ...],
    ) -> _Group:
        if len(shifts) > 1 or any(first > offset - stored for first in firsts):
            raise Unsupported("a prompt on a cache that is padded")
        window, chunk = group.window, group.chunk
        slides = bool(window and (offset + self.tokens > window or stored < offset))
        slides |= bool(chunk and stored + self.tokens > chunk)
        if window and stored >= window:  # The first new token sees the last window - 1 rows.
            spans = _without(spans, group.keep, stored - window + 1)
            stored = window - 1
        rows = stored + self.tokens
        if slides:
            capacity = ceil_div(rows, SLIDING_STEP) * SLIDING_STEP
        else:  # The decode step that follows then finds the buffers that it wants.
            capacity = group.limited(positions.capacity_for(rows + 1))
        return _Group(KVPosition(group, capacity, offset + self.tokens, rows, shifts, firsts), spans, slides)

    def integers(self) -> list[int]:
        found = [self.tokens]
        for _, group in self._groups.values():
            found += (group.after.offset + sum(group.after.shifts) - self.tokens, group.after.index - self.tokens)
        return found

    def buffers(self, specs: Mapping[int, Sequence[Spec]]) -> list[list[mx.array]]:
        """Return each KV cache's buffers, which nobody else can see. The program writes rows of ``specs``."""
        stream = mx.default_stream(mx.default_device())
        found = []
        for number, (cache, group) in enumerate(self._kv):
            fields, capacity = fields_of(cache), group.after.capacity
            if watch := watches.watch_of(cache):
                watch.flight.order_before(stream)
            if fields["keys"] is None:
                found.append([_zeros(spec, capacity) for spec in specs[number]])
                continue
            is_owned = watches.is_owned(cache)
            buffers = buffers_of(fields)
            rows = buffers[0].shape[2]
            for buffer, ((batch, heads, _, width), dtype) in zip(buffers, specs[number], strict=True):
                if buffer.dtype != dtype or buffer.shape != (batch, heads, rows, width):
                    raise Unsupported("a cache of another shape or type than the prompt's rows")
            if group.slides or rows < group.after.index or not is_owned:
                buffers = [positions.copied(buffer, group.spans, capacity) for buffer in buffers]
            found.append(buffers)
        return found

    def end(self, buffers: list[list[mx.array]], states: Sequence[Sequence[Any]], queued: list[mx.array]) -> None:
        """Give the caches their new arrays. The writes into ``buffers`` are done once ``queued`` is computed."""
        flight = Flight(mx.default_stream(mx.default_device()), queued)
        views = []
        for (cache, group), own in zip(self._kv, buffers, strict=True):
            fields = fields_of(cache)
            if group.slides:
                own = [buffer[:, :, : group.after.index] for buffer in own]
                views += own
            positions.set_buffers(fields, own)
            group.after.write_counters(fields, group.after.index, rotated=False)
            watches.watch(cache, Watch(flight, is_writable=not group.slides))
        for cache, new_states in zip(self._recurrent, states, strict=True):
            fields_of(cache)["cache"][:] = new_states
        mx.async_eval(views)  # Another thread could not evaluate them.


def _dtypes(fields: Fields) -> tuple[mx.Dtype, ...] | None:
    return None if fields["keys"] is None else tuple(buffer.dtype for buffer in buffers_of(fields))


def _zeros(spec: Spec, capacity: int) -> mx.array:
    (batch, heads, _, width), dtype = spec
    return mx.full((batch, heads, capacity, width), on_device(0.0, dtype))


def _without(spans: Sequence[slice], start: int, count: int) -> list[slice]:
    """Drop ``count`` of the rows that ``spans`` list, from the one that is ``start`` rows in."""
    kept, passed = [], 0
    for span in spans:
        rows = range(span.start or 0, span.stop)
        for part in (rows[: max(start - passed, 0)], rows[max(start + count - passed, 0) :]):
            if part:
                kept.append(slice(part.start, part.stop))
        passed += len(rows)
    return kept or [slice(0)]
