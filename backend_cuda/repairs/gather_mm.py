"""``mx.gather_mm``, which has three kernels on CUDA.

The one for single rows against transposed matrices is sound. The general one takes most of a minute to compile, or
fails to, and is avoided. The one for sorted rows assumes that matrices follow each other with no gap, takes at most
1,024 of them and no broadcast rows, and before MLX 0.32.5 counts their bytes in 32 bits.
"""

from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.ops.autodiff import differentiable, or_zeros, without_derivative
from backend_cuda.repairs import stock, transposes
from backend_cuda.repairs.common import IS_EARLY, Op, in_pieces, reaches_cuda, rerouting
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.exporting import exporting
from backend_cuda.runtime.tracing import transforming

_MAX_MATRICES, _MAX_BYTES = 1024, 2**31 - 1
_NO_GRADIENT = "[gather_mm] Indices have no derivative. Pass them through stop_gradient."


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
        is_sorted, is_swapped = sorted_indices and lhs_indices is None, transposes.swapped.get(b)
        if exporting() or (is_swapped and not is_sorted and a.shape[-2:-1] == (1,) and not transforming()):
            return out  # A function is repaired when it is imported.
        with rerouting(stream):
            is_swapped = is_swapped or b.size < transposes.LARGE  # A wrong guess costs a copy.
            a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
            a, b = _dense(a.astype(out.dtype)), b.astype(out.dtype)
            b = _dense(b.swapaxes(-1, -2) if is_swapped else b)
            b = mx.contiguous(b) if b.size < transposes.LARGE else b  # One value, broadcast, has no gaps either.
            b = b.swapaxes(-1, -2) if is_swapped else b
            indices = (
                x if x is None else without_derivative(x, ValueError, _NO_GRADIENT) for x in (lhs_indices, rhs_indices)
            )
            operands = a, b, *indices
            if is_sorted or not is_swapped or a.shape[-2] > 1 or b.ndim > 3 or 1 in b.shape[-2:]:
                return _grouped(original, is_sorted, *operands).reshape(out.shape)
            return (_with_grouped_gradient(original) if transforming() else original)(*operands).reshape(out.shape)

    return gather_mm


def _dense(x: mx.array) -> mx.array:
    """Return matrices with no gaps. Flattening copies only if there were some, and so does its gradient."""
    return x.flatten(0, -1 if x.size <= _MAX_BYTES else -2).reshape(x.shape)


@cache
def _with_grouped_gradient(original: Op) -> Op:
    def vjp(operands: Sequence[Any], cotangent: mx.array) -> list[mx.array]:
        return mx.vjp(lambda a, b: _grouped(original, False, a, b, *operands[2:]), operands[:2], [cotangent])[1]

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> mx.array:
        (a, b, *indices), (da, db) = operands, map(or_zeros, tangents[:2], operands)
        return mx.gather_mm(da, b, *indices) + mx.gather_mm(a, db, *indices)

    return differentiable(original, vjp, jvp)


def _indices(given: mx.array | None, x: mx.array) -> mx.array:
    """MLX compiles a gather for each type of index, so keep to one."""
    if given is None:
        return mx.arange(prod(x.shape[:-2]), dtype=mx.uint32).reshape(x.shape[:-2])
    return given.astype(mx.uint32)


def _grouped(
    original: Op, is_sorted: bool, a: mx.array, b: mx.array, lhs_indices: mx.array | None, rhs_indices: mx.array | None
) -> mx.array:
    """Multiply with the kernel for sorted rows, which its gradient also uses."""
    given, (height, depth) = _indices(rhs_indices, b), a.shape[-2:]
    lhs, rhs = mx.broadcast_arrays(_indices(lhs_indices, a), given)
    rows, b = a.reshape(-1, 1, depth), b.reshape(-1, *b.shape[-2:])
    chosen, matrices = lhs.flatten(), rhs.flatten()
    if height > 1:
        chosen, matrices = (
            (chosen[:, None] * height + mx.arange(height, dtype=mx.uint32)).flatten(),
            mx.repeat(matrices, height),
        )
    multiply = partial(in_pieces, partial(_sorted, original, b), _MAX_BYTES // (max(b.shape[1:]) * b.itemsize))
    if is_sorted and rhs.size == given.size:
        products = multiply(rows if len(rows) == len(chosen) else rows[chosen], matrices)
    else:
        order = mx.argsort(matrices)
        products = multiply(rows[chosen[order]], matrices[order])[mx.argsort(order)]
    return _dense(products).reshape(*rhs.shape, height, -1)


def _sorted(original: Op, b: mx.array, rows: mx.array, indices: mx.array) -> mx.array:
    step = min(_MAX_MATRICES, _MAX_BYTES // (b.nbytes // len(b)) + 1) if IS_EARLY else _MAX_MATRICES
    if len(b) <= step:
        return original(rows, b, None, indices, sorted_indices=True)
    out, indices = mx.array(0, b.dtype), indices.astype(mx.int32)
    for i, matrices in enumerate(stock.split(b, list(range(step, len(b), step)))):
        own = indices - i * step
        products = original(rows, matrices, None, mx.clip(own, 0, len(matrices) - 1), sorted_indices=True)
        out = mx.where(own.reshape(-1, 1, 1) >= 0, _dense(products), out)
    return out
