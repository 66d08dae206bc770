"""Copy or gather whole rows at memory speed."""

from functools import lru_cache
from math import gcd, prod

import mlx.core as mx

from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Launch, Shape, ceil_div, grid, kernel
from backend_cuda.runtime.probe import Gpu

_THREADS, _STEPS = 256, 4
_PIECE = 8


def copy_rows(x: mx.array, gpu: Gpu, stream: Stream = None) -> mx.array:
    """Return ``x`` in a buffer of its own."""
    rows = prod(x.shape[:-1])
    return _launch(x.shape, x.dtype, mx.uint32, (rows, rows, 0), gpu, stream)((x, x))[0]


def can_recut(x: mx.array) -> bool:
    return bool(x.size and not x.size % _PIECE)


def recut(x: mx.array, stream: Stream = None) -> mx.array:
    """Cut the rows into pieces and join them, which copies a transposed or strided matrix but fixes its shape.

    Weights often stay lazy until they are exported, and MLX cannot export ``mx.contiguous``.
    """
    return x.reshape(-1, _PIECE, stream=stream).reshape(x.shape, stream=stream)


def take_rows(x: mx.array, indices: mx.array, gpu: Gpu, axis: int = 0) -> mx.array:
    """Index ``x`` along ``axis``. The axes before it are also the first of ``indices``."""
    return _taking(x.shape, x.dtype, indices.shape, indices.dtype, axis, gpu)((x, indices))[0]


@lru_cache(256)
def _taking(shape: Shape, dtype: mx.Dtype, indices: Shape, index: mx.Dtype, axis: int, gpu: Gpu) -> Launch:
    counts = shape[axis], prod(indices), prod(indices[axis:])
    return _launch((*indices, *shape[axis + 1 :]), dtype, index, counts, gpu, None)


def _launch(
    shape: Shape, dtype: mx.Dtype, index: mx.Dtype, counts: tuple[int, int, int], gpu: Gpu, stream: Stream
) -> Launch:
    x_rows, rows, indexed = counts
    row_bytes = prod(shape) * dtype.size // rows
    size = gcd(row_bytes, 16)
    return kernel("rows", gpu, INDEX=index, BYTES=size, THREADS=_THREADS, STEPS=_STEPS).bound(
        (shape,),
        (dtype,),
        (x_rows, rows, row_bytes // size, indexed),
        repeated=False,
        blocks=grid(1, ceil_div(rows * row_bytes // size, _THREADS * _STEPS)),
        threads=_THREADS,
        stream=stream,
    )
