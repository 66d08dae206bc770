"""What the repairs share."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend.opaque_ops import is_recording
from backend_cuda.repairs import stock
from backend_cuda.runtime import backend, versions
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import fixed_shapes

Op = Callable[..., Any]

MAX_BLOCKS = 65_535
"""Along the second or third axis of a CUDA grid."""
MAX_AXES = 10
"""That MLX's CUDA kernels can index."""

IS_EARLY = versions.numbers(mx.__version__) < (0, 32, 5)
"""Some faults are gone in MLX 0.32.5."""

_BACKEND, _DEVICE = "cuda", mx.gpu

shape_of = mx.array.shape.fget  # While a step is traced, these attributes may refuse.
size_of = mx.array.size.fget


def reaches_cuda(stream: Stream) -> bool:
    """Say whether a call will run MLX's own CUDA kernels. One that the step compiler traces will not."""
    device = mx.default_device() if stream is None else getattr(stream, "device", stream)
    return backend.active == _BACKEND and getattr(device, "type", device) is _DEVICE and not is_recording()


def rerouting(stream: Stream) -> AbstractContextManager[Any]:
    """Return the context in which to build another route. That route holds for the present shapes only."""
    fixed_shapes.nodes += 1
    return nullcontext() if stream is None else mx.stream(stream)


def in_pieces(op: Op, most: int, *arrays: mx.array) -> mx.array:
    """Apply ``op`` to at most ``most`` items of the first axis at a time."""
    if (count := len(arrays[0])) <= most:
        return op(*arrays)
    return mx.concatenate([op(*(x[start : start + most] for x in arrays)) for start in range(0, count, most)])


def as_rows(a: mx.array, axis: int | Sequence[int] | None) -> mx.array:
    """Return a matrix with a row for each result of a reduction."""
    axes = range(a.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    reduced = sorted(each % a.ndim for each in axes)
    kept = [each for each in range(a.ndim) if each not in reduced]
    return mx.transpose(a, [*kept, *reduced]).reshape(prod(a.shape[each] for each in kept), -1)


def fresh(x: mx.array) -> mx.array:
    """Return a copy at the start of its own buffer. ``mx.contiguous`` keeps a view that fills most of its buffer."""
    return mx.concatenate([x, mx.zeros((0, *x.shape[1:]), x.dtype)])


def dense_heads(x: mx.array, stream: Stream) -> mx.array:
    """Return ``x`` with no gaps or repeats. Attention layers put heads before tokens, and that needs no copy."""
    if x.ndim != 4 or shape_of(x)[2] == 1:
        return mx.contiguous(x, stream=stream)
    tokens = mx.contiguous(stock.transpose(x, (0, 2, 1, 3), stream=stream), stream=stream)
    return stock.transpose(tokens, (0, 2, 1, 3), stream=stream)


@mx.custom_function
def with_dense_gradient(x: mx.array) -> mx.array:
    """Return ``x``, whose cotangent will pass through :func:`dense_heads`."""
    return x


with_dense_gradient.vjp(lambda _x, cotangent, _out: dense_heads(cotangent, None))


def unfused(op: Op, x: mx.array) -> mx.array:
    """Apply an op of ``mx.fast`` as MLX spells it in plain ops, which it does under ``mx.vmap``."""
    return mx.vmap(op)(mx.expand_dims(x, 0)).squeeze(0)


class Notes:
    """Numbers noted on recent arrays, which take no attributes. This keeps none of them alive."""

    _MOST = 4096

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[mx.array], int]] = {}

    def put(self, array: mx.array, number: int) -> None:
        if len(self._notes) >= self._MOST:
            self._notes = {key: note for key, note in self._notes.copy().items() if note[0]() is not None}
        self._notes[id(array)] = weakref.ref(array), number

    def get(self, array: mx.array, default: int = 0) -> int:
        note = self._notes.get(id(array))
        return note[1] if note and note[0]() is array else default
