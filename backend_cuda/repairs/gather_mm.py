"""``mx.gather_mm``, which has three kernels on CUDA.

The one for single rows against transposed matrices is sound. The other two assume that matrices follow each other with
no gap, and count in 32 bits. Of those, the general one fails in float32, and the one for sorted rows takes at most
1,024 matrices and no broadcast rows.
"""

from math import prod

import mlx.core as mx

from backend_cuda.repairs import stock, transposes
from backend_cuda.repairs.common import MOST_BLOCKS, Op, in_pieces, reaches_cuda, rerouting
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming

_MOST_MATRICES, _MOST_BYTES = 1024, 2**31 - 1


def gather_mm(original: Op) -> Op:
    def gather_mm(
        a: mx.array,
        b: mx.array,
        /,
        lhs_indices: mx.array | None = None,
        rhs_indices: mx.array | None = None,
        *,
        sorted_indices: bool = False,
        stream: Stream = None,
    ) -> mx.array:
        out = original(a, b, lhs_indices, rhs_indices, sorted_indices=sorted_indices, stream=stream)
        if (lhs_indices is None and rhs_indices is None) or not (reaches_cuda(stream) and out.size and a.size):
            return out
        is_sorted, is_swapped = sorted_indices and lhs_indices is None, transposes.is_swapped(b)
        is_vector = (a.ndim == 1 or a.shape[-2] == 1) and not is_sorted and not transforming()
        if is_vector and is_swapped:
            return out
        with rerouting(stream):
            a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
            lhs, rhs = mx.broadcast_arrays(_indices(lhs_indices, a), _indices(rhs_indices, b))
            in_order = lhs_indices is None and lhs.size == prod(a.shape[:-2])
            is_sorted = is_sorted and rhs.size == _indices(rhs_indices, b).size
            is_swapped = is_swapped or b.size < transposes.LARGE  # A wrong guess costs a copy.
            a, b = _stack(a.astype(out.dtype), False), _stack(b.astype(out.dtype), is_swapped)
            lhs, rhs = lhs.flatten(), rhs.flatten()
            fits = len(rhs) <= MOST_BLOCKS and max(a.nbytes, b.nbytes, out.nbytes) <= _MOST_BYTES
            if (is_vector and is_swapped) or (fits and out.itemsize == 2 and not is_sorted):
                return original(a, b, lhs, rhs).reshape(out.shape)
            return _row_by_row(original, a if in_order else a[lhs], b, rhs, is_sorted).reshape(out.shape)

    return gather_mm


def _indices(given: mx.array | None, x: mx.array) -> mx.array:
    return mx.arange(prod(x.shape[:-2])).reshape(x.shape[:-2]) if given is None else mx.stop_gradient(given)


def _stack(x: mx.array, is_swapped: bool) -> mx.array:
    """Return matrices with no gap between them. Merging their rows copies only if there was one."""
    if is_swapped:
        return stock.transpose(_stack(mx.swapaxes(x, -1, -2), False), (0, 2, 1))
    return x.flatten(0, -2).reshape(-1, *x.shape[-2:])


def _row_by_row(original: Op, a: mx.array, b: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
    """Multiply with the kernel for sorted rows, which its gradient also uses."""
    (_, height, depth), width = a.shape, b.shape[2]
    rows, indices = a.reshape(-1, 1, depth), indices if height == 1 else mx.repeat(indices, height)
    step = min(_MOST_MATRICES, _MOST_BYTES // (depth * width * b.itemsize) + 1)

    def multiply(rows: mx.array, indices: mx.array) -> mx.array:
        if len(b) <= step:
            return original(rows, b, None, indices, sorted_indices=True)
        out, indices = mx.array(0, b.dtype), indices.astype(mx.int32)
        for i, matrices in enumerate(stock.split(b, list(range(step, len(b), step)))):
            own = indices - i * step
            products = original(rows, matrices, None, mx.clip(own, 0, len(matrices) - 1), sorted_indices=True)
            out = mx.where(own.reshape(-1, 1, 1) >= 0, products, out)
        return out

    most = _MOST_BYTES // (max(depth, width) * b.itemsize)
    if is_sorted:
        return in_pieces(multiply, most, rows, indices)
    order = mx.argsort(indices)
    return in_pieces(multiply, most, rows[order], indices[order])[mx.argsort(order)]
