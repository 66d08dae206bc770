"""The gradients of a gathered affine product for its scales and biases, with no dense copy of the experts."""

import mlx.core as mx

from backend_cuda.ops.formats import cast
from backend_cuda.ops.layout import Layout
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import ceil_div, grid, kernel
from backend_cuda.runtime.probe import Gpu

TILE = 128


def scale_gradients(
    layout: Layout,
    x: mx.array,
    w: mx.array,
    lhs: mx.array,
    rhs: mx.array,
    cotangent: mx.array,
    gpu: Gpu,
    stream: Stream,
) -> list[mx.array]:
    """``lhs`` and ``rhs`` are uint32 tables of every item's matrices, all in range."""
    problem, format = layout.problem, layout.problem.format
    inputs = cast(x, problem.x_dtype, stream), lhs
    outputs = cotangent, mx.arange(problem.items, dtype=mx.uint32, stream=stream)
    down, across = (outputs, inputs) if problem.transpose else (inputs, outputs)
    rows, width = down[0].shape[-1], across[0].shape[-1]
    return kernel("scale_gradient", gpu, FORMAT=format, DOWN=down[0].dtype, ACROSS=across[0].dtype, TILE=TILE)(
        [*down, *across, w, rhs, mx.argsort(rhs, axis=None, stream=stream)],
        [(*w.shape[:-1], width // format.group_size)] * 2,
        [format.scale_dtype] * 2,
        [problem.items, problem.m, problem.matrices, rows, width],
        blocks=grid(ceil_div(rows, TILE) * ceil_div(width, TILE), problem.matrices),
        threads=(TILE // 8) ** 2,
        stream=stream,
    )
