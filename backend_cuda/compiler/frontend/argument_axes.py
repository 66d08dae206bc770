"""Guess which axes of a call's arguments run along its tokens and its sequences, from one call's shapes.

A wrong guess costs only speed. A program serves just the calls whose shapes give the same guess, and the trace that
makes it must hold for every length.
"""

from collections.abc import Sequence

import mlx.core as mx

from backend_cuda.compiler.frontend.token_axis import SEQUENCES, TOKENS
from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.compiler.ir.graph import Unsupported


def traced_shapes(arrays: Sequence[mx.array], tokens: int, sequences: int, squares: bool = True) -> list[Shape]:
    """Return the shapes with the stand-ins in them. The first array is ``[sequences, tokens, ...]``, or rows of floats.

    With ``squares``, ``[tokens, tokens]`` is taken for a mask, and otherwise for a table that happens to be that wide.
    """
    first, *others = arrays
    axis = 0 if first.ndim == 2 and mx.issubdtype(first.dtype, mx.floating) else 1
    if (1, *first.shape)[axis : axis + 2] != (sequences, tokens):
        raise Unsupported("a prompt whose first array is not one row for each token")
    shapes = [resized(first.shape, axis, TOKENS), *(x.shape for x in others)]
    if sequences > 1:
        if any(size % SEQUENCES == 0 for shape in shapes for size in shape):
            raise Unsupported(f"a batch with an axis of a multiple of {SEQUENCES}")
        shapes = [_with_sequences(shape, x.dtype, tokens, sequences) for x, shape in zip(arrays, shapes, strict=True)]
    shapes[1:] = [_with_tokens(shape, x.dtype, tokens, squares) for x, shape in zip(others, shapes[1:], strict=True)]
    return shapes


def _with_sequences(shape: Shape, dtype: mx.Dtype, tokens: int, sequences: int) -> Shape:
    """Positions of several kinds come as ``[kinds, sequences, tokens]``."""
    axis = 1 if shape[1:] == (sequences, tokens) and mx.issubdtype(dtype, mx.integer) else 0
    return resized(shape, axis, SEQUENCES) if shape[axis : axis + 1] == (sequences,) else shape


def _with_tokens(shape: Shape, dtype: mx.Dtype, tokens: int, squares: bool) -> Shape:
    axes = [axis for axis, size in enumerate(shape) if size == tokens]
    if len(axes) > 1:
        is_square = axes[-2:] == [len(shape) - 2, len(shape) - 1]
        if tokens == 1 or mx.issubdtype(dtype, mx.integer):
            axes = axes[-1:]
        elif is_square and squares and (len(shape) != 3 or dtype == mx.bool_):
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
