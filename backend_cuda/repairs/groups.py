"""Grouped convolutions with flipped weights: transposed ones, and the gradients of ordinary ones.

MLX frees its rearranged copy of the weights before cuDNN has read it. An ordinary convolution over a spread input gives
the same result with no such copy. Depthwise convolutions need none either.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.repairs.common import Op, reaches_cuda, rerouting
from backend_cuda.repairs.convolution import as_ordinary, each_axis, flipped, spread
from backend_cuda.runtime.exporting import exporting
from backend_cuda.runtime.launch import Shape
from backend_cuda.runtime.tracing import transforming


def forward(original: Op) -> Op:
    def convolve(input: mx.array, weight: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out = original(input, weight, *args, **kwargs)
        groups, stream = _groups(input, weight), kwargs.get("stream")
        if not (1 < groups < len(weight) and transforming() and reaches_cuda(stream)) or exporting():
            return out

        @mx.custom_function
        def function(x: mx.array, w: mx.array) -> mx.array:
            return original(x, w, *args, **kwargs)

        @function.vjp
        def _(operands: Sequence[mx.array], cotangent: mx.array, _out: mx.array) -> list[mx.array]:
            x, w = operands
            with rerouting(stream):
                back = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, -1).flatten(0, 1)
                for_input = _transposed(cotangent, back, x.shape, *_settings(x, args, kwargs))
                [for_weight] = mx.vjp(lambda w: original(x, w, *args, **kwargs), [w], [cotangent])[1]
                return [for_input.astype(x.dtype), for_weight]

        with rerouting(stream):
            return function(input, weight)

    return convolve


def transposed(original: Op) -> Op:
    def convolve(input: mx.array, weight: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        out = original(input, weight, *args, **kwargs)
        if not (1 < _groups(input, weight) < input.shape[-1] and reaches_cuda(stream := kwargs.get("stream"))):
            return out
        stride, padding, dilation = _settings(input, args, kwargs)
        if min(_margins(weight, padding, dilation)) < 0:  # MLX then crops the input before it spreads it.
            return out
        with rerouting(stream):
            return _transposed(input, weight, out.shape, stride, padding, dilation)

    return convolve


def general(original: Op) -> Op:
    return as_ordinary(original, forward(original), lambda input, weight: _groups(input, weight) > 1)


def _groups(input: mx.array, weight: mx.array) -> int:
    return input.shape[-1] // max(weight.shape[-1], 1)


def _settings(x: mx.array, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Shape]:
    """Return the stride, the padding before each axis and the dilation."""
    given: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1}
    given |= dict(zip(given, args, strict=False)) | kwargs
    padding = given["padding"]
    before = padding[0] if isinstance(padding, Sequence) and padding and isinstance(padding[0], Sequence) else padding
    return [each_axis(each, x) for each in (given["stride"], before, given["dilation"])]


def _margins(weight: mx.array, padding: Shape, dilation: Shape) -> list[int]:
    return [step * (size - 1) - pad for size, step, pad in zip(weight.shape[1:-1], dilation, padding, strict=True)]


def _transposed(
    x: mx.array, weight: mx.array, shape: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> mx.array:
    x = spread(x, stride)
    after = [whole - size + pad for whole, size, pad in zip(shape[1:-1], x.shape[1:-1], padding, strict=True)]
    pads = _margins(weight, padding, dilation), after
    return mx.conv_general(x, flipped(weight), 1, pads, dilation, 1, _groups(x, weight))
