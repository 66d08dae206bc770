"""Let ``logits[:, -1]`` skip the logits of a prompt's other tokens.

A compiled prompt returns lazy logits, whose last row is a product of its own. Indexing that reads only that row gets
the small product. The whole array has the same values there, so which is read changes nothing but the time.
"""

import weakref
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.runtime import stock
from backend_cuda.runtime.tracing import record_of


class _Logits(NamedTuple):
    array: "weakref.ref[mx.array]"
    original: mx.array
    """As it was returned. An assignment into the array gives that another record."""
    last: mx.array


_latest: list[_Logits] = []


def with_last_row(logits: mx.array, last: mx.array) -> mx.array:
    """Return ``logits [1, tokens, ...]`` with ``last [1, 1, ...]`` in its last row."""
    stock.setitem(logits, (slice(None), slice(-1, None)), last)
    _latest[:] = [_Logits(weakref.ref(logits, _forget), logits.__copy__(), last)]
    return logits


def _forget(_reference: Any, latest: list[_Logits] = _latest) -> None:
    """Use no global: the logits may die as Python exits, after this module has been emptied."""
    latest.clear()


def read(x: mx.array, key: tuple[Any, ...]) -> mx.array | None:
    """Return ``x[key]`` if ``x`` is the latest prompt's logits and that reads only their last row."""
    for logits in _latest[:]:
        if logits.array() is x and record_of(x) == record_of(logits.original):
            return _from_last_row(logits.last, key, logits.original.shape[1])
    return None


def _from_last_row(last: mx.array, key: tuple[Any, ...], tokens: int) -> mx.array | None:
    if key and key[0] is Ellipsis and len(key) == last.ndim:
        key = (slice(None), *key[1:])
    if len(key) < 2 or type(key[0]) not in (int, slice):
        return None
    row = key[1]
    if type(row) is int and row in (-1, tokens - 1):
        return stock.getitem(last, (key[0], 0, *key[2:]))
    if type(row) is slice and type(row.start) is int and (row.start, row.stop, row.step) == (-1, None, None):
        return stock.getitem(last, key)
    return None
