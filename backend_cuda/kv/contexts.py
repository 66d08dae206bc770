"""Plain arrays among a step's arguments whose length is run-time data.

They are the keys and values of a hand-written cache, which grow by ``mx.concatenate``, and what an encoder leaves for
cross-attention. Each is copied once into a buffer with room to spare. A step appends to that in place and returns a
view of the rows in use. No row of a view is written again, so views may be kept. An old one is copied if it returns.
"""

import weakref
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.kv import positions
from backend_cuda.runtime import stock
from backend_cuda.runtime.tracing import record_of


class Role(NamedTuple):
    axis: int
    grows: bool


Roles = tuple[Role | None, ...]
"""For each array among the arguments. One with no role has a fixed shape."""


def find_roles(
    arguments: Sequence[mx.array], extended: Mapping[int, int], results: Sequence[mx.array], sequences: int, tokens: int
) -> Roles:
    """Judge by one call, which ``extended`` some arrays, by their ids, along an axis. The first holds the tokens."""
    made = {(x.shape, x.dtype) for x in results}
    roles: list[Role | None] = [None]
    for x in arguments[1:]:
        is_state, is_float = (x.shape, x.dtype) in made, mx.issubdtype(x.dtype, mx.floating)
        axis = extended[id(x)] % x.ndim if id(x) in extended else None
        if axis is not None and (resized(x.shape, axis, x.shape[axis] + tokens), x.dtype) in made:
            roles.append(Role(axis, grows=True))
        elif is_float and not is_state and not is_per_token(x.shape, sequences, tokens):
            roles.append(Role(x.ndim - 2, grows=False))
        else:
            roles.append(None)
    lengths = {x.shape[role.axis] for x, role in zip(arguments, roles, strict=True) if role and not role.grows}
    for i, x in enumerate(arguments[1:], 1):
        if x.ndim > 1 and not roles[i] and x.shape[-1] in lengths:  # A mask of an encoder's padding.
            roles[i] = Role(x.ndim - 1, grows=False)
    return tuple(roles)


def is_per_token(shape: Shape, sequences: int, tokens: int) -> bool:
    """Say whether floats of this shape belong to the step's own tokens, as embeddings and rotary tables do."""
    if len(shape) <= 2:
        return len(shape) < 2 or shape[0] in (1, sequences)
    return shape[-2] == tokens


def buffer_shape(shape: Shape, axis: int, rows: int) -> Shape:
    """Programs write rows into the third of four axes."""
    return prod(shape[: min(axis, 1)]), prod(shape[1:axis]), rows, prod(shape[axis + 1 :])


class _Stored(NamedTuple):
    original: mx.array
    """Held so that no other array takes its record."""
    buffer: mx.array


Chain = dict[int, _Stored]
"""The buffers that one step leaves for the next, by the records of the arrays that stand for them."""

_chains: dict[int, tuple["weakref.ref[mx.array]", Chain]] = {}
"""By the id of one of those arrays. A chain lasts until it is used, or until that array dies."""


class Contexts:
    """Those of one call. Arrays that are equally long, and that all grow or all do not, are a group."""

    def __init__(self, arrays: Sequence[mx.array], roles: Roles, tokens: int) -> None:
        self.roles, self.tokens = roles, tokens
        self.groups: list[int | None] = []
        """Each argument's."""
        self.specs: list[tuple[Shape, mx.Dtype]] = []
        """Each argument's, with no rows if it is in a group."""
        numbers: dict[tuple[int, bool], int] = {}
        for x, role in zip(arrays, roles, strict=True):
            shape, group = x.shape, None
            if role:
                group = numbers.setdefault((shape[role.axis], role.grows), len(numbers))
                shape = resized(shape, role.axis, 0)
            self.groups.append(group)
            self.specs.append((shape, x.dtype))
        self.lengths = [length for length, _ in numbers]
        self.capacities = tuple(positions.capacity_for(length + tokens) for length in self.lengths)

    def integers(self) -> list[int]:
        """Return each group's length before the step, and after it if it grows."""
        return [each for length in self.lengths for each in (length, length + self.tokens)]

    def buffers(self, arrays: Sequence[mx.array], used: Collection[int], anchor: int) -> list[mx.array]:
        """Return the arrays, with a buffer in place of each context that is ``used``. Nobody else writes into those."""
        _, chain = _chains.pop(id(arrays[anchor]), (None, {}))
        found = list(arrays)
        for i in used:
            x, role, group = arrays[i], self.roles[i], self.groups[i]
            assert role and group is not None
            stored, capacity = chain.pop(record_of(x), None), self.capacities[group]
            if stored and stored.buffer.shape[2] == capacity:
                found[i] = stored.buffer
            else:
                rows = x.reshape(buffer_shape(x.shape, role.axis, self.lengths[group]))
                found[i] = positions.copied(rows, [slice(None)], capacity)
        return found

    def grown(self, number: int, buffer: mx.array) -> mx.array:
        """Return an argument with the step's rows, which are in its buffer."""
        role, group, (shape, _) = self.roles[number], self.groups[number], self.specs[number]
        assert role and group is not None
        if len(shape) != buffer.ndim or role.axis != 2:
            buffer = buffer.reshape(resized(shape, role.axis, buffer.shape[2]))
        return first_rows(buffer, role.axis, self.lengths[group] + self.tokens)


def first_rows(x: mx.array, axis: int, rows: int) -> mx.array:
    return stock.getitem(x, (*[slice(None)] * axis, slice(rows)))


def keep(anchor: mx.array, arrays: Sequence[mx.array], buffers: Sequence[mx.array]) -> None:
    """Remember the buffers that hold ``arrays``, for a step that is given ``anchor``."""
    key, chains = id(anchor), _chains  # The anchor may die as Python exits, after this module has been emptied.
    chain = {record_of(x): _Stored(x.__copy__(), buffer) for x, buffer in zip(arrays, buffers, strict=True)}
    _chains[key] = weakref.ref(anchor, lambda _: chains.pop(key, None)), chain
