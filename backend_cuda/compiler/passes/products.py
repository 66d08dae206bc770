"""Rewrite a graph's products for the tensor cores.

A ``gemv`` has the inputs ``x [items, columns, k]`` in a tensor core's type, the matrix of each item, and the weights.
Each row of its result takes ``terms`` columns. Where many items share matrices, it takes their ``groups`` instead: a
table in which each row is a matrix and some of its items.
"""

from collections.abc import Sequence
from math import prod

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import reduced_length, size
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.ops.plan import tensor_terms
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu

MAX_COLUMNS = 32
GROUP_COLUMNS = 8
LARGE_EXPERT = 1 << 22
"""Grouping repays the phases that it adds from two items a matrix, or from one if each has this many weights."""

_GROUPED_ITEMS = range(16, 1025)
_LARGEST_COPY = 1 << 20
_F16_ROOM = 2.0**14


def quantized(b: Builder, node: Node, inputs: Sequence[Node], gpu: Gpu) -> Node:
    """Rewrite a ``qmm`` or ``gather_qmm``."""
    x, *packed = inputs
    format = node.attrs["format"]
    x, matrices = (b.reshape(x, (1, *x.shape)), b.iota(1)) if node.op == Op.QMM else (x, packed.pop(0))
    count = prod(packed[0].shape[:-2])
    matrices = b.map("minimum", b.cast(matrices, mx.uint32), count - 1)
    if node.attrs.get("transpose", True):
        return b.reshape(_gemv(b, x, matrices, packed, format, node.dtype, gpu), node.shape)
    picked = [b.take(each, matrices, 0) for each in packed]
    shape = (*picked[1].shape[:2], picked[1].shape[2] * format.group_size)
    dense = b.node(Op.DEQUANTIZE, picked, shape, mx.float32, format=format)
    return b.cast(b.matmul(b.cast(x, mx.float32), b.swap(dense, 1, 2)), node.dtype)


def dense(b: Builder, x: Node, w: Node, gpu: Gpu) -> Node:
    """Rewrite a ``matmul`` whose ``w`` is a weight, or matrices taken from one."""
    (n, k), plain, source = w.shape[-2:], b.matmul(x, w), _unbatched(w)
    if source.op == Op.TRANSPOSE and source.inputs[0].op == Op.WEIGHT and len(source.shape) == 2:
        if not reduced_length(plain) or size(source) > _LARGEST_COPY:
            return plain
        # LoRA's first factor lies along the wrong axis for a sum.
        copy = Node(Op.WEIGHT, (), source.shape, source.dtype, source.inputs[0].attrs | {"transposed": True})
        return b.matmul(x, b.broadcast(copy, w.shape))
    if x.dtype not in (mx.float16, mx.bfloat16) or tensor_terms(x.dtype, gpu) or min(n, k) < 64 or k % 32:
        return plain
    if source.op == Op.WEIGHT and size(source) == n * k:
        matrices, stack = b.cast(b.iota(1), mx.uint32), source
    elif source.op == Op.TAKE and size(source) == size(w) and source.inputs[0].shape[1:] == (n, k):
        stack, indices = _unbatched(source.inputs[0]), source.inputs[1]
        whole = stack.op == Op.WEIGHT and size(stack) == size(source.inputs[0])
        if not whole or source.attrs["axis"] or indices.dtype != mx.uint32:
            return plain
        matrices = b.map("minimum", b.reshape(indices, (size(indices),)), size(stack) // (n * k) - 1)
    else:
        return plain
    x = b.reshape(x, (size(matrices), size(x) // k // size(matrices), k))
    return b.reshape(_gemv(b, x, matrices, [stack], DENSE, x.dtype, gpu), plain.shape)


def _unbatched(w: Node) -> Node:
    while w.op in (Op.BROADCAST, Op.RESHAPE) and w.inputs[0].shape[-2:] == w.shape[-2:]:
        [w] = w.inputs
    return w


def _gemv(
    b: Builder, x: Node, matrices: Node, packed: Sequence[Node], format: Format, dtype: mx.Dtype, gpu: Gpu
) -> Node:
    (items, rows, k), (*stack, n, _) = x.shape, packed[0].shape
    x = x if x.dtype in (mx.float16, mx.bfloat16) else b.cast(x, mx.float32)
    terms = tensor_terms(x.dtype, gpu)
    if terms == 2 and gpu.arch >= 80 and format.scale_dtype not in (mx.float16, mx.bfloat16):
        terms = 3  # Two of bfloat16 keep 16 bits, which is enough only for a model that is stored in half precision.
    width = max(terms, 1)
    if (runs := ceil_div(rows, MAX_COLUMNS // width)) > 1:
        padded = ceil_div(rows, runs) * runs
        x = b.concatenate([x, b.cut(x, 1, 0, padded - rows)], 1)
        matrices = b.reshape(b.broadcast(b.reshape(matrices, (items, 1)), (items, runs)), (items * runs,))
        product = _gemv(b, b.reshape(x, (items * runs, padded // runs, k)), matrices, packed, format, dtype, gpu)
        return b.cut(b.reshape(product, (items, padded, n)), 1, 0, rows)
    if rows == 1 and items in _GROUPED_ITEMS and items >= prod(stack) * (1 if n * k >= LARGE_EXPERT else 2):
        members = GROUP_COLUMNS // width
        most = min(items, prod(stack) + (items - prod(stack)) // members)
        matrices = b.node(Op.GROUPS, (matrices,), (most, 1 + members), mx.uint32)

    def gemv(columns: Node, dtype: mx.Dtype) -> Node:
        return b.node(Op.GEMV, (columns, matrices, *packed), (items, rows, n), dtype, format=format, terms=width)

    def in_terms(values: Node, dtype: mx.Dtype) -> Node:
        parts = [b.cast(values, dtype)]
        while len(parts) < terms:
            values = b.map("subtract", values, b.cast(parts[-1], mx.float32))
            parts.append(b.cast(values, dtype))
        together = b.concatenate([b.reshape(each, (items, rows, 1, k)) for each in parts], 2)
        return b.reshape(together, (items, terms * rows, k))

    if not terms:
        return gemv(x, dtype)
    x = b.cast(x, mx.float32)
    if gpu.arch >= 80:
        return gemv(in_terms(x, mx.bfloat16), dtype)
    # sm_75 multiplies only float16, so bring each row into its range.
    largest = b.map("maximum", b.reduce("max", b.map("abs", x)), 1e-30)
    scaled = b.map("multiply", x, b.map("divide", b.broadcast(b.scalar(_F16_ROOM, mx.float32), largest.shape), largest))
    product = gemv(in_terms(scaled, mx.float16), mx.float32)
    return b.cast(b.map("multiply", product, b.map("multiply", largest, 1 / _F16_ROOM)), dtype)
