"""Reduce MLX's batch broadcasting to a list of items, each naming one matrix of x and one of w."""

from dataclasses import dataclass, replace
from math import prod

import mlx.core as mx

from backend_cuda.ops.formats import Format
from backend_cuda.ops.plan import Problem
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Shape


@dataclass(frozen=True)
class Selector:
    """Item ``i`` uses matrix ``i // repeat % count`` of a stack of shape ``stack``. ``repeat`` 0 needs a table."""

    stack: Shape
    repeat: int

    @property
    def count(self) -> int:
        return prod(self.stack)

    def table(self, indices: mx.array | None, batch: Shape, stream: Stream) -> mx.array:
        """Return every item's matrix, as 32-bit integers of shape ``batch``."""
        if indices is None:
            indices = mx.arange(self.count, dtype=mx.uint32, stream=stream).reshape(self.stack, stream=stream)
        elif indices.itemsize != 4:
            indices = indices.astype(mx.uint32, stream=stream)
        return indices if indices.shape == batch else mx.broadcast_to(indices, batch, stream=stream)


@dataclass(frozen=True, eq=False)
class Layout:
    """One product's shapes. The output has the shape ``batch`` followed by ``(rows, n)``, less ``rows`` for 1-D x."""

    problem: Problem
    batch: Shape
    out_shape: Shape
    left: Selector
    right: Selector


def lay_out(
    format: Format, x: mx.array, w: mx.array, out: mx.array, transpose: bool, has_lhs: bool, has_rhs: bool
) -> Layout:
    """Describe the product whose unevaluated result, as stock MLX builds it, is ``out``."""
    batch, gathered = out.shape[:-2], has_lhs or has_rhs
    left = select(x.shape[:-2], batch, has_lhs)
    # MLX pairs a 1-D or 2-D x with the first matrix of a stack.
    right = select(w.shape[:-2] if x.ndim > 2 or gathered else (), batch, has_rhs)
    m, items = x.shape[-2] if x.ndim > 1 else 1, prod(batch)
    if not gathered and items and left.count == items and right.repeat > 1:
        # Neighbouring items that share a matrix are one taller item, which reads it once.
        m, items = m * right.repeat, items // right.repeat
        left, right = Selector((items,), 1), replace(right, repeat=1)
    x_dtype = x.dtype if mx.issubdtype(x.dtype, mx.floating) else out.dtype
    problem = Problem(
        format, x_dtype, out.dtype, transpose, m, out.shape[-1], x.shape[-1], items, right.count, gathered
    )
    return Layout(problem, batch, out.shape, left, right)


def select(stack: Shape, batch: Shape, indexed: bool) -> Selector:
    """Describe how ``stack`` is broadcast to ``batch``."""
    if indexed:
        return Selector(stack, 0)
    padded = (1,) * (len(batch) - len(stack)) + stack
    own = [axis for axis, size in enumerate(padded) if size != 1]
    first, end = (own[0], own[-1] + 1) if own else (0, 0)
    return Selector(stack, prod(batch[end:]) if padded[first:end] == batch[first:end] else 0)
