"""Guess which axes of a call's arguments run along its tokens, from one call's shapes.

A wrong guess costs only speed. A program serves just the calls whose shapes give the same guess, and the trace that
makes it must hold for every length.
"""

from collections.abc import Sequence

import mlx.core as mx

from backend_cuda.compiler.frontend.token_axis import TOKENS
from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.compiler.ir.graph import Unsupported


def traced_shapes(arrays: Sequence[mx.array], tokens: int, squares: bool = True) -> list[Shape]:
    """Return the shapes with the stand-in for the tokens. The first array decides what the tokens are.

    With ``squares``, ``[tokens, tokens]`` is taken for a mask, and otherwise for a table that happens to be that wide.
    """
    first, *others = arrays
    axis = 0 if first.ndim == 2 and mx.issubdtype(first.dtype, mx.floating) else 1
    if first.shape[axis : axis + 1] != (tokens,):
        raise Unsupported("a prompt whose first array is not one row for each token")
    return [resized(first.shape, axis, TOKENS), *(_traced_shape(x, tokens, first.shape, squares) for x in others)]


def _traced_shape(x: mx.array, tokens: int, first: Shape, squares: bool) -> Shape:
    shape = x.shape
    axes = [axis for axis, size in enumerate(shape) if size == tokens]
    if len(axes) > 1:
        is_square = axes[-2:] == [x.ndim - 2, x.ndim - 1]
        if tokens == 1 or mx.issubdtype(x.dtype, mx.integer):
            axes = axes[-1:]
        elif is_square and squares and (x.ndim, shape[0]) != (3, first[0]):
            axes = axes[-2:]
        else:
            axes = [axes[-2] if is_square else next(axis for axis in axes if axis)]
    return tuple(TOKENS if axis in axes else size for axis, size in enumerate(shape))


def check_stateless(arrays: Sequence[mx.array], shapes: Sequence[Shape]) -> None:
    """Refuse a call whose other sizes are likely to change too, since each of those would need a trace of its own."""
    if len(shapes[0]) > 3:
        raise Unsupported("a call on images")
    for x, shape in zip(arrays, shapes, strict=True):
        if TOKENS not in shape and mx.issubdtype(x.dtype, mx.floating) and sum(size > 1 for size in shape[1:]) > 1:
            raise Unsupported("a call on sequences of two lengths")
