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
    return _launch(x, None, x.shape, rows, rows, gpu, stream)


def take_rows(x: mx.array, indices: mx.array, gpu: Gpu) -> mx.array:
    """Return ``x[indices]``."""
    return _launch(x, indices, (*indices.shape, *x.shape[1:]), len(x), indices.size, gpu, None)


def _launch(
    x: mx.array, indices: mx.array | None, shape: Shape, x_rows: int, rows: int, gpu: Gpu, stream: Stream
) -> mx.array:
    row_bytes = x.nbytes // x_rows
    size = gcd(row_bytes, 16)
    index = mx.uint32 if indices is None else indices.dtype
    return kernel("rows", gpu, INDEX=index, BYTES=size, THREADS=_THREADS, STEPS=_STEPS)(
        [x, x if indices is None else indices],
        [shape],
        [x.dtype],
        [x_rows, rows, row_bytes // size, int(indices is not None)],
        blocks=grid(1, ceil_div(rows * row_bytes // size, _THREADS * _STEPS)),
        threads=_THREADS,
        stream=stream,
    )[0]
