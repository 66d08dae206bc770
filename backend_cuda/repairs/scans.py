"""Exclusive scans, and the gradients that use them.

When MLX scans in place, each stretch of an exclusive scan overwrites the first input of the next.
"""

from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Op, as_rows, fresh, reaches_cuda, rerouting, size_of
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import is_traced

_STRETCH, _CONTIGUOUS_STRETCH = 32, 4096


def scan(original: Op) -> Op:
    def scan(a: mx.array, /, axis: int | None = None, **options: Any) -> mx.array:
        out, stream = original(a, axis, **options), options.get("stream")
        if (size_of(out) and options.get("inclusive", True)) or not reaches_cuda(stream):
            return out
        with rerouting(stream):
            if not out.size:  # Its kernel would have no blocks.
                return mx.zeros(out.shape, out.dtype)
            x, axis = (a.flatten(), 0) if axis is None else (a, axis % a.ndim)
            if x.shape[axis] <= _STRETCH:
                return out
            lead, order = (slice(None),) * axis, -1 if options.get("reverse") else 1
            first, rest = (slice(-1, None), slice(1, None)) if order < 0 else (slice(1), slice(-1))
            identity = original(x[(*lead, first)], axis, **options)
            totals = original(x, axis, **options | {"inclusive": True})[(*lead, rest)]
            return mx.concatenate([identity, totals][::order], axis)

    return scan


def cumprod(original: Op) -> Op:
    """Its gradient finds the first zero with an exclusive scan, which is in place if the input has gaps."""

    def cumprod(a: mx.array, /, *args: Any, **options: Any) -> mx.array:
        if type(a) is mx.array and size_of(a) > _STRETCH and is_traced(a) and reaches_cuda(options.get("stream")):
            with rerouting(options.get("stream")):
                a = fresh(a)
        return original(a, *args, **options)

    return scan(cumprod)


def prod(original: Op) -> Op:
    def prod(a: mx.array, /, axis: Any = None, keepdims: bool = False, *, stream: Stream = None) -> mx.array:
        out = original(a, axis, keepdims, stream=stream)
        is_long = size_of(a) > _STRETCH * size_of(out) and mx.issubdtype(out.dtype, mx.inexact)
        if not (is_long and is_traced(a) and reaches_cuda(stream)):
            return out
        with rerouting(stream):
            rows = as_rows(a, axis)
            while rows.shape[1] > 1:
                rows = mx.pad(rows, [(0, 0), (0, -rows.shape[1] % _STRETCH)], constant_values=1)
                rows = original(rows.reshape(len(rows), -1, _STRETCH), 2)
            return rows.reshape(out.shape)

    return prod


def setitem(original: Op) -> Op:
    """The gradient of ``x[mask] = values`` numbers the values with an exclusive scan."""

    def __setitem__(x: mx.array, key: Any, values: Any) -> None:
        is_mask = type(key) is type(values) is mx.array and key.dtype == mx.bool_
        if not (is_mask and size_of(x) > _CONTIGUOUS_STRETCH and is_traced(values) and reaches_cuda(None)):
            return original(x, key, values)
        original(x.__copy__(), key, values)
        with rerouting(None):
            rest, mask = x.shape[key.ndim :], mx.stop_gradient(key).flatten()
            if values.ndim > len(rest) and len(values):
                values = values[mx.clip(mask.cumsum() - 1, 0, len(values) - 1)]
            if values.size:
                merged = mx.where(mask.reshape(-1, *[1] * len(rest)), values.astype(x.dtype), x.reshape(-1, *rest))
                original(x, ..., merged.reshape(x.shape))

    return __setitem__
