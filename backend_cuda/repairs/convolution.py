"""Convolutions that spread their input: transposed ones, and the gradients of strided ones.

Before 0.32.5, MLX keeps cuDNN's plans by a key that lacks the spread, so such a convolution may run another's plan.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import IS_EARLY, Op, reaches_cuda, rerouting
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Shape
from backend_cuda.runtime.tracing import transforming

_spreads: dict[Hashable, Shape] = {}
"""The spread that each plan is for. These keys are no finer than MLX's."""


def forward(original: Op) -> Op:
    return _repaired(original, is_transposed=False)


def transposed(original: Op) -> Op:
    return _repaired(original, is_transposed=True)


def general(original: Op) -> Op:
    return as_ordinary(original, forward(original), lambda *_: True) if IS_EARLY else original


def as_ordinary(original: Op, ordinary: Op, applies: Callable[[mx.array, mx.array], bool]) -> Op:
    """Return a ``conv_general`` that spreads and flips in plain ops, and leaves the rest to ``ordinary``."""

    def conv_general(
        input: mx.array,
        weight: mx.array,
        /,
        stride: Any = 1,
        padding: Any = 0,
        kernel_dilation: Any = 1,
        input_dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
        *,
        stream: Stream = None,
    ) -> mx.array:
        out = original(input, weight, stride, padding, kernel_dilation, input_dilation, groups, flip, stream=stream)
        if not (applies(input, weight) and reaches_cuda(stream)):
            return out
        if max(steps := each_axis(input_dilation, input)) > 1 or flip:
            with rerouting(stream):
                input, weight = spread(input, steps), flipped(weight) if flip else weight
        plain = ordinary(input, weight, stride, padding, kernel_dilation, 1, groups, stream=stream)
        return plain if plain.shape == out.shape else out  # MLX crops for negative padding before it spreads.

    return conv_general


def _repaired(original: Op, is_transposed: bool) -> Op:
    """The stride spreads the input if the convolution ``is_transposed``, and otherwise its gradient's."""

    def convolve(input: mx.array, weight: mx.array, /, stride: Any = 1, *args: Any, **kwargs: Any) -> mx.array:
        out, stream = original(input, weight, stride, *args, **kwargs), kwargs.get("stream")
        if not ((is_transposed or transforming()) and reaches_cuda(stream)):
            return out
        small, large = (input, out) if is_transposed else (out, input)
        if not (extra := _free_batch(small, large, weight, each_axis(stride, input)) - len(input)):
            return out
        with rerouting(stream):
            padded = mx.pad(input, [(0, extra), *[(0, 0)] * (input.ndim - 1)])
            return original(padded, weight, stride, *args, **kwargs)[: len(input)]

    return convolve if IS_EARLY else original


def each_axis(setting: int | Sequence[int], x: mx.array) -> Shape:
    values = (setting,) if isinstance(setting, int) else tuple(setting) or (1,)
    return values * (x.ndim - 2 if len(values) == 1 else 1)


def _free_batch(small: mx.array, large: mx.array, weight: mx.array, steps: Shape) -> int:
    """Claim the least batch size, from the present one, whose plan is for no other spread."""
    batch, *sizes, channels = small.shape
    margins = (whole - (size - 1) * step for whole, size, step in zip(large.shape[1:], sizes, steps, strict=False))
    key = (*sizes, channels, large.shape[-1], *weight.shape[1:-1], *margins)
    while _spreads.setdefault((batch, key), steps) != steps:
        batch += 1
    return batch


def spread(x: mx.array, steps: Shape) -> mx.array:
    for axis, step in enumerate(steps, 1):
        spaced = mx.stack([x, *[mx.zeros_like(x)] * (step - 1)], axis + 1).flatten(axis, axis + 1)
        x = spaced[(*[slice(None)] * axis, slice((x.shape[axis] - 1) * step + 1))]
    return x


def flipped(weight: mx.array) -> mx.array:
    return mx.flip(weight, list(range(1, weight.ndim - 1)))
