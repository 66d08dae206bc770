"""Tell which of a step's arguments are contexts, and along which axis."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.builder import Shape, resized


class Role(NamedTuple):
    axis: int
    grows: bool


class Roles:
    """``each`` has an item for each array among the arguments. One with no role has a fixed shape."""

    def __init__(self, each: Sequence[Role | None]) -> None:
        self.each = tuple(each)
        self.fixed = [i for i, role in enumerate(each) if not role]
        self.contexts = [i for i, role in enumerate(each) if role]
        self.growing = [i for i, role in enumerate(each) if role and role.grows]
        self.anchor = next(iter(self.growing + self.contexts), 0)
        """The argument by which a step finds the buffers that the step before it left."""

    def updated(self, found: "Roles") -> "Roles":
        """Keep what is known, since a length may equal another size by chance. Only growth is always news."""
        pairs = zip(self.each, found.each, strict=True)
        each = tuple(new if new and new.grows and not old else old for old, new in pairs)
        return self if each == self.each else Roles(each)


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
    return Roles(roles)


def is_per_token(shape: Shape, sequences: int, tokens: int) -> bool:
    """Say whether floats of this shape belong to the step's own tokens, as embeddings and rotary tables do."""
    if len(shape) <= 2:
        return len(shape) < 2 or shape[0] in (1, sequences)
    return shape[-2] == tokens
