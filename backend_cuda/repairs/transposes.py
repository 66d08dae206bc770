"""Transposed views that MLX cannot copy: those of over ten axes, and matrices with millions of columns.

Almost any op may copy its input, so such a transpose is carried out at once, by a kernel that can. Products, which read
a transposed matrix where it lies, still get the view.
"""

import weakref
from copy import copy
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.repairs import stock
from backend_cuda.repairs.common import MAX_AXES, MAX_BLOCKS, Notes, Op, reaches_cuda, rerouting, shape_of, size_of
from backend_cuda.runtime.tracing import record_of, transforming

LARGE = 1 << 20
_AXES_A_PASS = 3
"""Moving these leaves few enough runs of adjacent axes for one copy."""

views: dict[int, tuple[mx.array, mx.array]] = {}
"""By a copy's id, its value when it was made, and the view that it stands for."""
swapped = Notes()
"""1 for a large stack of matrices that likely lie column by column."""


def transposing(original: Op) -> Op:
    """Repair any op that permutes the axes of its first argument."""

    def transposed(a: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out = original(a, *args, **kwargs)
        if size_of(out) < LARGE and out.ndim <= MAX_AXES:
            return out
        before, after, stream = shape_of(a), shape_of(out), kwargs.get("stream")
        if len(after) == 2 and max(after) < LARGE:
            return out
        if len(after) == 3 and after == (before[0], before[2], before[1]) and not swapped.get(a):
            swapped.put(out, 1)
        if not (_may_fail(before, after, out.itemsize) and reaches_cuda(stream)):
            return out
        order = original(mx.zeros(tuple(range(a.ndim))), *args, **kwargs).shape
        is_long = _is_long(before, order, a.itemsize)
        if not (is_long or a.ndim > MAX_AXES or (transforming() and _is_long(after, _inverse(order), a.itemsize))):
            return out
        with rerouting(stream):
            moved = _moved(a, order)
        if is_long:
            views[id(moved)] = copy(moved), out
            weakref.finalize(moved, views.pop, id(moved))
        return moved

    return transposed


def attribute(original: Any) -> property:
    """Repair ``array.T`` or ``array.mT``."""
    plain, repaired = original.fget, transposing(original.fget)

    def transposed(a: mx.array) -> mx.array:
        shape = shape_of(a)  # Every linear layer comes here with its weights.
        return plain(a) if len(shape) == 2 and shape[0] < LARGE and shape[1] < LARGE else repaired(a)

    return property(transposed, doc=original.__doc__)


def view(x: Any) -> Any:
    """Return the view that ``x`` is a copy of, or else ``x``. After an assignment, it holds another node."""
    made, source = views.get(id(x), (None, x))
    return source if made is not None and record_of(made) == record_of(x) else x


def _most_columns(itemsize: int) -> int:
    """Each block of MLX's transposing copy takes a tile."""
    return MAX_BLOCKS * 16 * min(16 // itemsize, 8)


@lru_cache(1024)
def _may_fail(before: tuple[int, ...], after: tuple[int, ...], itemsize: int) -> bool:
    old, new = ([size for size in shape if size != 1] for shape in (before, after))
    sides = (prod(side) for i in range(1, len(old)) if old[i:] + old[:i] == new for side in (old[:i], old[i:]))
    return 0 not in old and (len(old) > MAX_AXES or max(sides, default=0) > _most_columns(itemsize))


def _is_long(shape: tuple[int, ...], order: tuple[int, ...], itemsize: int) -> bool:
    """Say whether the result amounts to a transposed matrix with too many columns."""
    axes = [axis for axis in order if shape[axis] > 1]
    is_matrix = sum(a > b for a, b in pairwise(axes)) == 1 and axes[-1] < axes[0]
    return is_matrix and prod(shape[: axes[0]]) > _most_columns(itemsize)


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def _moved(a: mx.array, order: tuple[int, ...]) -> mx.array:
    placed = 0
    while sum(b != a + 1 for a, b in pairwise(order)) >= MAX_AXES - 1:
        placed += _AXES_A_PASS
        step = (*order[:placed], *sorted(order[placed:]))
        a, order = _copied(a, step), tuple(map(step.index, order))
    return _copied(a, order)


def _copied(a: mx.array, order: tuple[int, ...]) -> mx.array:
    """Joining copies with MLX's general kernel. So does the gradient of splitting."""
    axis = next(axis for axis in order if a.shape[axis] > 1)
    return mx.concatenate([stock.transpose(part, order) for part in stock.split(a, [1], axis)], order.index(axis))
