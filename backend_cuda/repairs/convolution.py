"""Convolutions that spread their input: transposed ones, and the gradients of strided ones.

MLX keeps cuDNN's plans by a key that lacks the spread, so such a convolution may run another's plan.
"""

from collections.abc import Hashable
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting
from backend_cuda.runtime.launch import Shape
from backend_cuda.runtime.tracing import transforming

_spreads: dict[Hashable, Shape] = {}
"""The spread that each plan is for. These keys are no finer than MLX's."""


def forward(original: Op) -> Op:
    return _repaired(original, "stride", 0, is_transposed=False)


def transposed(original: Op) -> Op:
    return _repaired(original, "stride", 0, is_transposed=True)


def general(original: Op) -> Op:
    return _repaired(_repaired(original, "input_dilation", 3, is_transposed=True), "stride", 0, is_transposed=False)


def _repaired(original: Op, name: str, place: int, is_transposed: bool) -> Op:
    """The spread is the argument with that ``name`` or ``place``. Unless ``is_transposed``, it is the gradient's."""

    def convolve(input: mx.array, weight: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out, stream = original(input, weight, *args, **kwargs), kwargs.get("stream")
        if not ((is_transposed or transforming()) and reaches_cuda(stream)):
            return out
        spread = args[place] if len(args) > place else kwargs.get(name, 1)
        small, large = (input, out) if is_transposed else (out, input)
        if not (extra := _free_batch(small, large, weight, spread) - len(input)):
            return out
        with rerouting(stream):
            padded = mx.pad(input, [(0, extra), *[(0, 0)] * (input.ndim - 1)])
            return original(padded, weight, *args, **kwargs)[: len(input)]

    return convolve


def _free_batch(small: mx.array, large: mx.array, weight: mx.array, spread: Any) -> int:
    """Claim the least batch size, from the present one, whose plan is for no other spread."""
    (batch, *sizes, channels), steps = small.shape, (spread,) if isinstance(spread, int) else tuple(spread)
    steps = (steps or (1,)) * (len(sizes) if len(steps) < 2 else 1)
    margins = (whole - (size - 1) * step for whole, size, step in zip(large.shape[1:], sizes, steps, strict=False))
    key = (*sizes, channels, large.shape[-1], *weight.shape[1:-1], *margins)
    while _spreads.setdefault((batch, key), steps) != steps:
        batch += 1
    return batch
