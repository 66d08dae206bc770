"""Guess which axes of a call's arguments run along its tokens and its sequences, from one call's shapes.

A wrong guess costs only speed. A program serves just the calls whose shapes give the same guess, and the trace that
makes it must hold for every length.
"""

from functools import lru_cache

import mlx.core as mx

from backend_cuda.compiler.frontend.calls import Spec
from backend_cuda.compiler.frontend.token_axis import SEQUENCES, TOKENS
from backend_cuda.compiler.ir.builder import Shape, resized
from backend_cuda.compiler.ir.graph import Unsupported


@lru_cache(256)
def traced(specs: tuple[Spec, ...], tokens: int, sequences: int, squares: bool = True) -> tuple[Spec, ...]:
    """Put the stand-ins into the shapes. The first array is ``[sequences, tokens, ...]``, or rows of floats.

    With ``squares``, ``[tokens, tokens]`` is taken for a mask, and otherwise for a table that happens to be that wide.
    """
    (first, dtype), *others = specs
    axis = 0 if len(first) == 2 and mx.issubdtype(dtype, mx.floating) else 1
    if (1, *first)[axis : axis + 2] != (sequences, tokens):
        raise Unsupported("a prompt whose first array is not one row for each token")
    found = [(resized(first, axis, TOKENS), dtype), *others]
    if sequences > 1:
        if any(size % SEQUENCES == 0 for shape, _ in found for size in shape):
            raise Unsupported(f"a batch with an axis of a multiple of {SEQUENCES}")
        found = [(_with_sequences(shape, dtype, tokens, sequences), dtype) for shape, dtype in found]
    return found[0], *((_with_tokens(shape, dtype, tokens, squares), dtype) for shape, dtype in found[1:])


def _with_sequences(shape: Shape, dtype: mx.Dtype, tokens: int, sequences: int) -> Shape:
    """Positions of several kinds come as ``[kinds, sequences, tokens]``."""
    axis = 1 if shape[1:] == (sequences, tokens) and mx.issubdtype(dtype, mx.integer) else 0
    return resized(shape, axis, SEQUENCES) if shape[axis : axis + 1] == (sequences,) else shape


def _with_tokens(shape: Shape, dtype: mx.Dtype, tokens: int, squares: bool) -> Shape:
    axes = [axis for axis, size in enumerate(shape) if size == tokens]
    if len(axes) > 1:
        is_square = axes[-2:] == [len(shape) - 2, len(shape) - 1]
        is_embedding = len(shape) == 3 and shape[0] in (1, SEQUENCES) and dtype != mx.bool_
        if tokens == 1 or mx.issubdtype(dtype, mx.integer):
            axes = axes[-1:]
        elif is_square and squares and not is_embedding:
            axes = axes[-2:]
        else:
            axes = [axes[-2] if is_square else next(axis for axis in axes if axis)]
    return tuple(TOKENS if axis in axes else size for axis, size in enumerate(shape))
