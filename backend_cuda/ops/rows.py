"""Copy or gather whole rows at memory speed."""

from math import gcd, prod

import mlx.core as mx

from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Shape, ceil_div, grid, kernel
from backend_cuda.runtime.probe import Gpu

_THREADS, _STEPS = 256, 4


def copy_rows(x: mx.array, gpu: Gpu, stream: Stream = None) -> mx.array:
    """Return ``x`` in a buffer of its own."""
    rows = prod(x.shape[:-1])
    return _launch(x, None, x.shape, (rows, rows, 0), gpu, stream)


def take_rows(x: mx.array, indices: mx.array, gpu: Gpu, axis: int = 0) -> mx.array:
    """Index ``x`` along ``axis``. The axes before it are also the first of ``indices``."""
    counts = x.shape[axis], indices.size, prod(indices.shape[axis:])
    return _launch(x, indices, (*indices.shape, *x.shape[axis + 1 :]), counts, gpu, None)


def _launch(
    x: mx.array, indices: mx.array | None, shape: Shape, counts: tuple[int, int, int], gpu: Gpu, stream: Stream
) -> mx.array:
    x_rows, rows, indexed = counts
    row_bytes = prod(shape) * x.itemsize // rows
    size = gcd(row_bytes, 16)
    index = mx.uint32 if indices is None else indices.dtype
    return kernel("rows", gpu, INDEX=index, BYTES=size, THREADS=_THREADS, STEPS=_STEPS)(
        [x, x if indices is None else indices],
        [shape],
        [x.dtype],
        [x_rows, rows, row_bytes // size, indexed],
        blocks=grid(1, ceil_div(rows * row_bytes // size, _THREADS * _STEPS)),
        threads=_THREADS,
        stream=stream,
    )[0]
