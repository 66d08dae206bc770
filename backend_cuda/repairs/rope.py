"""``mx.fast.rope``, which gives its result the layout of its input, even a broadcast or reversed one."""

from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Op, dense_heads, reaches_cuda, rerouting, shape_of, unfused, with_dense_gradient
from backend_cuda.runtime.exporting import exporting
from backend_cuda.runtime.tracing import transforming

_DEEP, _FEW_ANGLES = 128, 32
"""With this many sequences and heads, and fewer angles, MLX's blocks may be deeper than CUDA allows."""


def rope(original: Op) -> Op:
    def rope(a: mx.array, dims: int, **options: Any) -> mx.array:
        stream = options.get("stream")
        if type(a) is not mx.array or a.ndim < 3 or not reaches_cuda(stream) or exporting():
            return original(a, dims, **options)
        shape = shape_of(a)
        if dims // 2 * shape[-2] < _FEW_ANGLES and shape[0] * -(-prod(shape[1:-2]) // 4) >= _DEEP:
            with rerouting(stream):
                return unfused(lambda x: original(x, dims, **options), a)
        out = original(dense_heads(a, stream), dims, **options)
        if not transforming():
            return out
        with rerouting(stream):
            return with_dense_gradient(out)

    return rope
