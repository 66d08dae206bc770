"""Plain arrays among a step's arguments whose length is run-time data.

They are the keys and values of a hand-written cache, which grow by ``mx.concatenate``, and what an encoder leaves for
cross-attention. Each is copied once into a buffer with room to spare. A step appends to that in place and returns a
view of the rows in use. No row of a view is written again, so views may be kept. An old one is copied if it returns.
"""

import weakref
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.kv import positions
from backend_cuda.kv.roles import Roles
from backend_cuda.runtime import stock
from backend_cuda.runtime.tracing import record_of


def buffer_shape(shape: Shape, axis: int, rows: int) -> Shape:
    """Programs write rows into the third of four axes."""
    return prod(shape[: min(axis, 1)]), prod(shape[1:axis]), rows, prod(shape[axis + 1 :])


def first_rows(axis: int, rows: int) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(rows)


class Context(NamedTuple):
    """Contexts that are equally long, and that all grow or all do not, are a ``group``."""

    shape: Shape
    """With no rows."""
    dtype: mx.Dtype
    axis: int
    group: int
    grows: bool


class _Buffer(NamedTuple):
    for_kernels: mx.array
    for_views: mx.array
    """The same, with the context's own axes."""


class _Chain(NamedTuple):
    """What one step leaves for the next, which need not look at each array again if it is given just these."""

    anchor: "weakref.ref[mx.array]"
    roles: Roles
    records: list[int]
    copies: list[mx.array]
    """Of the arrays, so that no others take their records."""
    each: dict[int, Context]
    signature: str
    lengths: list[int]
    capacities: tuple[int, ...]
    buffers: dict[int, _Buffer]


_chains: dict[int, _Chain] = {}
"""By the id of their anchor. A chain lasts until a step uses it, or until that array dies."""


class Contexts:
    """Those of one call."""

    def __init__(self, arrays: Sequence[mx.array], roles: Roles, tokens: int) -> None:
        self.arrays, self.roles, self.tokens = arrays, roles, tokens
        self.each: dict[int, Context] = {}
        """By the argument's number."""
        self.lengths: list[int] = []
        """Each group's."""
        self.signature = ""
        """Equal for contexts that one program can serve. Text, because Python remembers its hash."""
        self._buffers: dict[int, _Buffer] = {}
        if chain := self._chain():
            self.each, self.lengths, self.signature = chain.each, chain.lengths, chain.signature
        elif roles.contexts:
            self._describe()
        self.capacities = tuple(positions.capacity_for(length + tokens) for length in self.lengths)

    def _chain(self) -> _Chain | None:
        roles, arrays = self.roles, self.arrays
        chain = _chains.get(id(arrays[roles.anchor])) if roles.contexts else None
        is_whole = chain and chain.roles is roles and chain.records == [record_of(arrays[i]) for i in roles.contexts]
        return chain if is_whole else None

    def _describe(self) -> None:
        groups: dict[tuple[int, bool], int] = {}
        for i, (x, role) in enumerate(zip(self.arrays, self.roles.each, strict=True)):
            if role:
                group = groups.setdefault((x.shape[role.axis], role.grows), len(groups))
                self.each[i] = Context(resized(x.shape, role.axis, 0), x.dtype, role.axis, group, role.grows)
        self.lengths, self.signature = [length for length, _ in groups], repr(self.each)

    def integers(self) -> list[int]:
        """Return each group's length before the step, and after it if it grows."""
        return [each for length in self.lengths for each in (length, length + self.tokens)]

    def inputs(self, used: Collection[int]) -> list[mx.array]:
        """Return the arguments, with a buffer in place of each context that is ``used``. No other step has those."""
        inputs, chain = list(self.arrays), _chains.pop(id(self.arrays[self.roles.anchor]), None)
        if chain and chain.each is self.each and chain.capacities == self.capacities:
            self._buffers = chain.buffers
        elif chain:
            self._buffers = self._still_valid(chain)
        for i in used:
            if i not in self._buffers:
                self._buffers[i] = self._copied(i)
            inputs[i] = self._buffers[i].for_kernels
        return inputs

    def _still_valid(self, chain: _Chain) -> dict[int, _Buffer]:
        """The caller may make some contexts anew for each step, as it may a mask."""
        records, valid = dict(zip(chain.roles.contexts, chain.records, strict=True)), {}
        for i, buffer in chain.buffers.items():
            is_same = chain.roles is self.roles and records[i] == record_of(self.arrays[i])
            if is_same and buffer.for_kernels.shape[2] == self.capacities[self.each[i].group]:
                valid[i] = buffer
        return valid

    def _copied(self, number: int) -> _Buffer:
        shape, _, axis, group, _ = self.each[number]
        rows = self.arrays[number].reshape(buffer_shape(shape, axis, self.lengths[group]))
        buffer = positions.copied(rows, [slice(None)], self.capacities[group])
        return _Buffer(buffer, buffer.reshape(resized(shape, axis, self.capacities[group])))

    def advance(self, appended: Collection[int]) -> list[mx.array]:
        """Return the arguments with the rows that the step has appended, and leave their buffers for the next."""
        arrays, lengths = list(self.arrays), list(self.lengths)
        keys: dict[tuple[int, int], tuple[slice, ...]] = {}
        for i in appended:
            _, _, axis, group, _ = self.each[i]
            if (axis, group) not in keys:
                lengths[group] = self.lengths[group] + self.tokens
                keys[axis, group] = first_rows(axis, lengths[group])
            arrays[i] = stock.getitem(self._buffers[i].for_views, keys[axis, group])
        if len(appended) == len(self.roles.growing):  # Otherwise a group's members now differ in length.
            self._leave(arrays, lengths)
        return arrays

    def _leave(self, arrays: Sequence[mx.array], lengths: list[int]) -> None:
        copies, anchor = [arrays[i].__copy__() for i in self.roles.contexts], arrays[self.roles.anchor]
        key, chains = id(anchor), _chains  # The anchor may die as Python exits, after this module has been emptied.
        reference = weakref.ref(anchor, lambda _: chains.pop(key, None))
        records = list(map(record_of, copies))
        chains[key] = _Chain(
            reference, self.roles, records, copies, self.each, self.signature, lengths, self.capacities, self._buffers
        )
