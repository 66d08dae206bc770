"""Run one call on the default device, over views and precisions, and compare it with MLX's CPU stream in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

TOLERANCES = {mx.float32: 2e-4, mx.float16: 8e-3, mx.bfloat16: 5e-2}
"""Of the largest error, relative to the largest value."""

_FILLER = 1000
"""What lies around a view, unless it holds indices."""


def _inside(values, shape, key):
    buffer = np.full(shape, _FILLER if values.dtype.kind in "fc" else 0, values.dtype)
    buffer[key] = values
    return buffer, lambda x: x[key]


def _part(values, axis, start=0, step=1, room=1):
    """Along ``axis``, the buffer's length is a multiple of ``room``."""
    axis, shape = max(axis, -values.ndim) % values.ndim, list(values.shape)
    stop = start + step * shape[axis]
    shape[axis] = -(-stop // room) * room
    return _inside(values, shape, (*[slice(None)] * axis, slice(start, stop, step)))


def _offset(values):
    buffer, cut = _part(values.ravel(), 0, 1)
    return buffer, lambda x: cut(x).reshape(values.shape)


def _swapped(values, first, second):
    axes = first % values.ndim, second % values.ndim
    return values.swapaxes(*axes), lambda x: x.swapaxes(*axes)


def _reversed(values):
    return _inside(values, values.shape, (slice(None, None, -1),) * values.ndim)


def _broadcast(values, *axes):
    key = tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))
    return values[key], lambda x: mx.broadcast_to(x, values.shape)


VIEWS = {
    "plain": lambda a: (a, lambda x: x),
    "computed": lambda a: (a, lambda x: mx.where(mx.array(True), x, x)),
    "offset": _offset,
    "columns": lambda a: _part(a, -1, 3, room=2),
    "head": lambda a: _part(a, -1, room=a.shape[-1] + 1),
    "window": lambda a: _part(a, -2, 8, room=256 if a.ndim > 1 and a.shape[-2] > 200 else 4),
    "strided": lambda a: _part(a, -1, step=2),
    "alternate": lambda a: _part(a, 0, step=2),
    "transposed": lambda a: (a.T, lambda x: x.T),
    "swapped": lambda a: _swapped(a, -1, -2),
    "heads": lambda a: _swapped(a, -2, -3),
    "reversed": _reversed,
    "batch-broadcast": lambda a: _broadcast(a, 0),
    "row-broadcast": lambda a: _broadcast(a, a.ndim - 2),
    "scalar": lambda a: _broadcast(a, *range(a.ndim)),
}
"""Each gives a buffer, and the ops that take from it an array of the given shape."""

KEEPING = tuple(name for name in VIEWS if "broadcast" not in name and name != "scalar")
"""The views that keep every value."""


@dataclass(frozen=True)
class Case:
    """An operand is a shape, for normal values, or a function from a random generator to a NumPy array."""

    function: Callable
    operands: tuple
    gradient: bool = True
    halves: bool = True
    views: tuple = tuple(VIEWS)
    slack: float = 1

    def trials(self):
        """Yield a dtype and the views to draw from: each in float32, and then mixtures."""
        yield from ((mx.float32, (view,)) for view in self.views)
        yield from [(mx.float32, self.views)] * (len(self.operands) > 1 and len(self.views) > 3) * 3
        if self.halves:
            yield from ((mx.float16 if i % 2 else mx.bfloat16, (view,)) for i, view in enumerate(self.views))
            yield mx.float16, self.views[:1]
            yield mx.bfloat16, self.views


def _view(values, view, dtype, reference):
    """Only the view holds its buffer, so MLX may write a result there."""
    buffer, take = VIEWS[view if values.ndim and values.size else "plain"](values)
    array = mx.array(np.array(buffer, order="C"))
    array = array.astype(dtype) if array.dtype == mx.float32 else array
    if not reference:
        return take(array)
    return mx.array(np.array(take(array.astype(mx.float32) if array.dtype == dtype else array), order="C"))


def _listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def _run(case, dtype, views, seed, reference):
    rng = np.random.default_rng(seed)

    def draw(operand):
        values = np.asarray(operand(rng) if callable(operand) else rng.standard_normal(operand, np.float32))
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        return _view(values, views[rng.integers(len(views))], dtype, reference)

    results = _listed(case.function(*map(draw, case.operands)))
    if case.gradient:
        operands = [draw(each) for each in case.operands]
        places = [i for i, each in enumerate(operands) if mx.issubdtype(each.dtype, mx.floating)]

        def of_floats(*floats):
            given = dict(zip(places, floats, strict=True))
            return _listed(case.function(*(given.get(i, each) for i, each in enumerate(operands))))

        cotangents = [draw(each.shape).astype(each.dtype) for each in results]
        results += mx.vjp(of_floats, [operands[i] for i in places], cotangents)[1]
    # A further op also finds a result whose layout is described wrongly.
    results = [each.astype(mx.complex64 if each.dtype == mx.complex64 else mx.float32) * 1 for each in results]
    mx.eval(results)
    return [np.array(each) for each in results]


def error(got, wanted):
    """Return the largest error, relative to the largest finite value or to 1."""
    if got.shape != wanted.shape:
        return np.inf
    with np.errstate(invalid="ignore"):
        gaps = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, abs(got - wanted))
    return np.nan_to_num(gaps, nan=np.inf).max(initial=0) / abs(wanted[np.isfinite(wanted)]).max(initial=1)


def differences(case, dtype, views, seed):
    """Return the error of each result that is out of tolerance. Gradients are numbered after the outputs."""
    with mx.stream(mx.cpu):
        wanted = _run(case, dtype, views, seed, reference=True)
    got = _run(case, dtype, views, seed, reference=False)
    errors = (float(error(*pair)) for pair in zip(got, wanted, strict=True))
    return {i: each for i, each in enumerate(errors) if each > case.slack * TOLERANCES[dtype]}


def faults(case):
    """Return the trials that differ."""
    found = ((dtype, views, differences(case, dtype, views, seed)) for seed, (dtype, views) in enumerate(case.trials()))
    return [each for each in found if each[2]]
