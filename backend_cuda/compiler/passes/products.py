"""Rewrite rules that put a graph's products on the tensor cores.

A ``gemv`` has the inputs ``x [items, columns, k]`` in a tensor core's type, the matrix of each item, and the weights.
Each row of its result takes ``parts`` columns: its hi/lo split. Where many items share matrices, it takes their
``groups`` instead: a table in which each row is a matrix and some of its items.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import reduced_length, size, unbroadcast
from backend_cuda.compiler.ir.builder import Builder, resized
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning

_HALVES = (mx.float16, mx.bfloat16)
_DENSE_K_MULTIPLE = 32  # The kernel copies rows of weights in pieces of this many.
_F16_SCALE = 2.0**14  # What a row's largest value becomes: near the top of float16's range.
_TINY = 1e-30


class _Weights(NamedTuple):
    """One matrix or a stack of them: the codes, and any scales and biases."""

    packed: Sequence[Node]
    format: Format

    @property
    def matrices(self) -> int:
        return prod(self.packed[0].shape[:-2])

    @property
    def rows(self) -> int:
        return self.packed[0].shape[-2]


def qmm_to_gemv(b: Builder, node: Node, gpu: Gpu) -> Node:
    x, *packed = node.inputs
    weights = _Weights(packed, node.attrs["format"])
    product = _gemv(b, b.reshape(x, (1, *x.shape)), _clamped(b, b.iota(1), weights), weights, node.dtype, gpu)
    return b.reshape(product, node.shape)


def gather_qmm_to_gemv(b: Builder, node: Node, gpu: Gpu) -> Node | None:
    if not node.attrs["transpose"]:
        return None
    x, matrices, *packed = node.inputs
    weights = _Weights(packed, node.attrs["format"])
    return _gemv(b, x, _clamped(b, matrices, weights), weights, node.dtype, gpu)


def untransposed_qmm_to_matmul(b: Builder, node: Node) -> Node | None:
    """The GEMV sums along a row of codes. This product sums across rows, so it decodes each weight as it reads it."""
    if node.attrs["transpose"]:
        return None
    (x, matrices, *packed), format = node.inputs, node.attrs["format"]
    matrices = _clamped(b, matrices, _Weights(packed, format))
    picked = [b.take(each, matrices, 0) for each in packed]
    items, rows, groups = picked[1].shape
    dense = b.node(Op.DEQUANTIZE, picked, (items, rows, groups * format.group_size), mx.float32, format=format)
    return b.cast(b.matmul(b.cast(x, mx.float32), b.swap(dense, 1, 2)), node.dtype)


def copy_transposed_weight(b: Builder, node: Node) -> Node | None:
    """LoRA's first factor lies along the wrong axis for a sum, so read a transposed copy of it."""
    x, w = node.inputs
    view = _unbatched(w)
    if view.op != Op.TRANSPOSE or view.inputs[0].op != Op.WEIGHT or len(view.shape) != 2:
        return None
    if not reduced_length(node) or size(view) > tuning.MAX_TRANSPOSED_COPY:
        return None
    copy = Node(Op.WEIGHT, (), view.shape, view.dtype, view.inputs[0].attrs | {"transposed": True})
    return b.matmul(x, b.broadcast(copy, w.shape))


def dense_matmul_to_gemv(b: Builder, node: Node, gpu: Gpu) -> Node | None:
    """An unquantized linear layer."""
    w = node.inputs[1]
    matrix = _unbatched(w)
    is_one_matrix = matrix.op == Op.WEIGHT and size(matrix) == prod(w.shape[-2:])
    if not is_one_matrix or "transposed" in matrix.attrs or not _suits_tensor_cores(w, gpu):
        return None
    return _dense_gemv(b, node, b.cast(b.iota(1), mx.uint32), _Weights([matrix], DENSE), gpu)


def dense_experts_to_gemv(b: Builder, node: Node, gpu: Gpu) -> Node | None:
    """Unquantized matrices that are taken from a stack."""
    w = node.inputs[1]
    taken = _unbatched(w)
    if taken.op != Op.TAKE or taken.attrs["axis"] != 0 or size(taken) != size(w) or not _suits_tensor_cores(w, gpu):
        return None
    source, indices = taken.inputs
    stack = _unbatched(source)
    is_whole_stack = stack.op == Op.WEIGHT and size(stack) == size(source) and source.shape[1:] == w.shape[-2:]
    if not is_whole_stack or indices.dtype != mx.uint32:
        return None
    weights = _Weights([stack], DENSE)
    return _dense_gemv(b, node, _clamped(b, b.reshape(indices, (size(indices),)), weights), weights, gpu)


def cached_keys_to_gemv(b: Builder, node: Node, gpu: Gpu) -> Node | None:
    """Many heads that score one head of cached keys, as in latent attention. The buffer is the GEMV's matrix.

    The step's own rows may not be in it yet, so they get a small product of their own.
    """
    x, w = node.inputs
    write = unbroadcast(w)
    if write.op != Op.CACHE_WRITE or len(x.shape) != 4 or write.shape != resized(w.shape, 1, 1):
        return None
    (buffer, rows, position, sequences), (batch, heads, tokens, width) = write.inputs, x.shape
    if heads * tokens < tuning.MIN_QUERIES_OF_CACHE_GEMV or not _suits_tensor_cores(w, gpu):
        return None
    matrices = b.cast(b.map("minimum", b.iota(batch), b.map("subtract", sequences, 1)), mx.uint32)
    is_roomy = gpu.shared_bytes >= tuning.RESIDENT_BLOCKS * tuning.WIDE_DENSE_GEMV_BYTES
    passes = ceil_div(heads * tokens, tuning.MAX_COLUMNS if is_roomy else tuning.GROUP_COLUMNS)
    queries = b.reshape(x, (batch, heads * tokens, width))
    old = b.reshape(_in_passes(b, queries, matrices, _Weights([buffer], DENSE), x.dtype, gpu, passes), node.shape)
    new = b.matmul(x, b.broadcast(rows, resized(rows.shape, 1, heads)))
    past = b.map("subtract", b.iota(w.shape[2]), position)
    is_new = b.compare("less", b.cast(past, mx.uint32), rows.shape[2])
    new = b.broadcast(new, node.shape) if rows.shape[2] == 1 else b.take(new, past, 3)
    return b.map("where", b.broadcast(is_new, node.shape), new, old)


def _unbatched(w: Node) -> Node:
    while w.op in (Op.BROADCAST, Op.RESHAPE) and w.inputs[0].shape[-2:] == w.shape[-2:]:
        [w] = w.inputs
    return w


def _suits_tensor_cores(w: Node, gpu: Gpu) -> bool:
    n, k = w.shape[-2:]
    is_native = w.dtype in _HALVES and not hi_lo_parts(w.dtype, gpu)
    return is_native and min(n, k) >= tuning.MIN_DENSE_SIDE and k % _DENSE_K_MULTIPLE == 0


def _clamped(b: Builder, matrices: Node, weights: _Weights) -> Node:
    return b.map("minimum", b.cast(matrices, mx.uint32), weights.matrices - 1)


def _dense_gemv(b: Builder, node: Node, matrices: Node, weights: _Weights, gpu: Gpu) -> Node:
    x, items = node.inputs[0], size(matrices)
    k = x.shape[-1]
    x = b.reshape(x, (items, size(x) // k // items, k))
    return b.reshape(_gemv(b, x, matrices, weights, x.dtype, gpu), node.shape)


def _gemv(b: Builder, x: Node, matrices: Node, weights: _Weights, dtype: mx.Dtype, gpu: Gpu) -> Node:
    """Return the product of ``x [items, rows, k]`` and each item's matrix, in ``dtype``."""
    items, rows, k = x.shape
    x = x if x.dtype in _HALVES else b.cast(x, mx.float32)
    is_native = not hi_lo_parts(x.dtype, gpu)
    parts = _parts(x.dtype, weights.format, gpu)
    passes = ceil_div(rows, tuning.MAX_COLUMNS // parts)
    if passes > 1:
        return _in_passes(b, x, matrices, weights, dtype, gpu, passes)
    if rows == 1 and _is_worth_grouping(items, weights, k):
        matrices = _grouped(b, matrices, weights.matrices, tuning.GROUP_COLUMNS // parts)

    def gemv(columns: Node, dtype: mx.Dtype) -> Node:
        inputs, shape = (columns, matrices, *weights.packed), (items, rows, weights.rows)
        return b.node(Op.GEMV, inputs, shape, dtype, format=weights.format, parts=parts)

    if is_native:
        return gemv(x, dtype)
    x = b.cast(x, mx.float32)
    if gpu.arch >= 80:
        return gemv(_hi_lo_split(b, x, parts, mx.bfloat16), dtype)
    # sm_75 multiplies only float16, so bring each row into its range.
    largest = b.map("maximum", b.reduce("max", b.map("abs", x)), _TINY)
    scale = b.map("divide", b.broadcast(b.scalar(_F16_SCALE, mx.float32), largest.shape), largest)
    product = gemv(_hi_lo_split(b, b.map("multiply", x, scale), parts, mx.float16), mx.float32)
    return b.cast(b.map("multiply", product, b.map("multiply", largest, 1 / _F16_SCALE)), dtype)


def _parts(dtype: mx.Dtype, format: Format, gpu: Gpu) -> int:
    """Return how many half-precision columns stand for one row of activations."""
    if dtype == mx.float32 and gpu.arch >= 80 and format.scale_dtype not in _HALVES:
        return 3  # Two of bfloat16 keep 16 bits, which is enough only for a model that is stored in half precision.
    return max(hi_lo_parts(dtype, gpu), 1)


def _hi_lo_split(b: Builder, x: Node, parts: int, dtype: mx.Dtype) -> Node:
    """Follow each row, rounded to ``dtype``, with rows of what the rounding has left out."""
    items, rows, k = x.shape
    rounded = [b.cast(x, dtype)]
    while len(rounded) < parts:
        x = b.map("subtract", x, b.cast(rounded[-1], mx.float32))
        rounded.append(b.cast(x, dtype))
    together = b.concatenate([b.reshape(each, (items, rows, 1, k)) for each in rounded], 2)
    return b.reshape(together, (items, parts * rows, k))


def _in_passes(b: Builder, x: Node, matrices: Node, weights: _Weights, dtype: mx.Dtype, gpu: Gpu, passes: int) -> Node:
    """Divide each item's rows among several items, which each read the matrix."""
    items, rows, k = x.shape
    each = ceil_div(rows, passes)
    padded = b.concatenate([x, b.cut(x, 1, 0, each * passes - rows)], 1)
    repeated = b.reshape(b.broadcast(b.reshape(matrices, (items, 1)), (items, passes)), (items * passes,))
    product = _gemv(b, b.reshape(padded, (items * passes, each, k)), repeated, weights, dtype, gpu)
    return b.cut(b.reshape(product, (items, each * passes, weights.rows)), 1, 0, rows)


def _is_worth_grouping(items: int, weights: _Weights, k: int) -> bool:
    items_per_matrix = 1 if weights.rows * k >= tuning.LARGE_EXPERT else 2
    return items in tuning.GROUPED_ITEMS and items >= weights.matrices * items_per_matrix


def _grouped(b: Builder, matrices: Node, count: int, members: int) -> Node:
    """At worst, each of the ``count`` matrices has a group of one, and the other items fill theirs."""
    items = size(matrices)
    max_groups = min(items, count + (items - count) // members)
    return b.node(Op.GROUPS, (matrices,), (max_groups, 1 + members), mx.uint32)
