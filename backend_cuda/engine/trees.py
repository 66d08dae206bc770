"""A step's arguments and results, split into their arrays and all the rest."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv import sessions

Tree = tuple[Any, ...]


def flatten(value: Any, arrays: list[mx.array], lists: list[Any]) -> Tree:
    """Collect the arrays and the lists of caches in ``value``, and return all the rest of it, hashable."""
    kind = type(value)
    if kind is mx.array:
        arrays.append(value)
        return (kind,)
    if kind in (list, tuple) and sessions.is_caches(value):
        lists.append(value)
        return (sessions.Session,)
    if kind in (list, tuple):
        return kind, *[flatten(each, arrays, lists) for each in value]
    if kind is dict:
        return kind, *[(key, flatten(each, arrays, lists)) for key, each in value.items()]
    if value is None or kind in (bool, int, float, str):
        return kind, value
    raise Unsupported(f"an argument or result of type {kind.__name__}")


def unflatten(tree: Tree, arrays: Iterator[mx.array], cache: Any) -> Any:
    kind, *parts = tree
    if kind is mx.array:
        return next(arrays)
    if kind is sessions.Session:
        return cache
    if kind in (list, tuple):
        return kind(unflatten(part, arrays, cache) for part in parts)
    return {key: unflatten(part, arrays, cache) for key, part in parts} if kind is dict else parts[0]
