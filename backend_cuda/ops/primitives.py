"""MLX's primitives, as its exporter lists them, spelled with its public functions.

Functions are looked up at each call, so that they are the replacements. Tuples of names follow MLX's enumerations.
"""

import re
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.runtime.launch import Shape

REPLACED = frozenset({"QuantizedMatmul", "GatherQMM", "Quantize", "GatherMM", "ScaledDotProductAttention"})
"""The primitives that are worth building a graph again for."""

_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")
_UPDATES = ("maximum", "minimum", "add", "multiply", None)
"""The ways in which Scatter and SliceUpdate combine a new value with the old one."""


class Primitive(NamedTuple):
    """``state`` holds its arguments. The shape and dtype are its first output's."""

    name: str
    state: list[Any]
    shape: Shape
    dtype: mx.Dtype


class Unspellable(Exception):
    """No public function makes this form of the primitive."""


def _require(condition: Any) -> None:
    if not condition:
        raise Unspellable


def _namesake(p: Primitive, *inputs: mx.array) -> Any:
    """The function has the primitive's name, and takes its inputs and then its state."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", p.name).lower()
    return getattr(mx, name if hasattr(mx, name) else p.name.lower())(*inputs, *p.state)


def _divide(p: Primitive, a: mx.array, b: mx.array) -> mx.array:
    _require(mx.issubdtype(p.dtype, mx.inexact))
    return a / b


def _equal(p: Primitive, a: mx.array, b: mx.array) -> mx.array:
    _require(not p.state[0])  # NaN equals NaN.
    return mx.equal(a, b)


def _slices(starts: list[int], stops: list[int], steps: list[int]) -> tuple[slice, ...]:
    _require(min(steps, default=1) > 0)
    return tuple(map(slice, starts, stops, steps))


def _updated(x: mx.array, index: Any, update: mx.array, kind: int) -> mx.array:
    if method := _UPDATES[kind]:
        return getattr(x.at[index], method)(update)
    x = x.__copy__()
    x[index] = update
    return x


def _slice_update(p: Primitive, x: mx.array, update: mx.array) -> mx.array:
    kind, *bounds = p.state
    return _updated(x, _slices(*bounds), update, kind)


def _positions(shape: Shape, axis: int) -> mx.array:
    """Return the indices along one axis, in a shape that broadcasts to ``shape``."""
    return mx.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))


def _scatter(p: Primitive, x: mx.array, *rest: mx.array) -> mx.array:
    """Each index is the corner of a window, whose axes are the last of ``values``."""
    (kind, axes), (*corners, values) = p.state, rest
    window = values.shape[-x.ndim :]
    index = [_positions(window, axis) for axis in range(x.ndim)]
    for axis, corner in zip(axes, corners, strict=True):
        index[axis] = index[axis] + corner.reshape(*corner.shape, *[1] * x.ndim)
    return _updated(x, tuple(index), values, kind)


def _masked_scatter(p: Primitive, x: mx.array, mask: mx.array, values: mx.array) -> mx.array:
    _require(len(x) == 1)  # Only mx.vmap makes a batch.
    x = x[0]
    x[mask[0]] = values[0]
    return x[None]


def _gather(p: Primitive, x: mx.array, *indices: mx.array) -> mx.array:
    axes, sizes = p.state
    _require(axes and list(sizes) == [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    x = x.transpose(*axes, *(axis for axis in range(x.ndim) if axis not in axes))
    return x[indices if len(indices) > 1 else indices[0]].reshape(p.shape)


def _scatter_axis(p: Primitive, x: mx.array, indices: mx.array, values: mx.array) -> mx.array:
    overwrites, along = p.state
    if overwrites:
        return mx.put_along_axis(x, indices, values, along)
    index = [indices if axis == along else _positions(values.shape, axis) for axis in range(x.ndim)]
    return x.at[tuple(index)].add(values)


def _pad(p: Primitive, x: mx.array, value: mx.array) -> mx.array:
    axes, low, high = p.state
    _require(list(axes) == list(range(x.ndim)))
    return mx.pad(x, list(zip(low, high, strict=True)), constant_values=value)


def _reduce(p: Primitive, x: mx.array) -> mx.array:
    kind, axes = p.state
    return (mx.all, mx.any, mx.sum, mx.prod, mx.min, mx.max)[kind](x, axes, keepdims=True)


def _scan(p: Primitive, x: mx.array) -> mx.array:
    kind, axis, reverse, inclusive = p.state
    return (mx.cummax, mx.cummin, mx.cumsum, mx.cumprod)[kind](x, axis, reverse=reverse, inclusive=inclusive)


def _fft(p: Primitive, x: mx.array) -> mx.array:
    axes, inverse, real = p.state[:3]
    function = getattr(mx.fft, "i" * inverse + "r" * real + "fftn")
    signal = p.shape if inverse else x.shape
    return function(x, [signal[axis] for axis in axes], axes)


def _number_of_elements(p: Primitive, x: mx.array) -> mx.array:
    axes, inverted, _ = p.state
    count = prod(x.shape[axis] for axis in axes)
    return mx.array(1 / count if inverted else count, p.dtype)


def _convolution(p: Primitive, x: mx.array, w: mx.array) -> mx.array:
    stride, low, high, *rest = p.state
    return mx.conv_general(x, w, stride, (low, high), *rest)


def _weight(array: mx.array) -> mx.array | None:
    """A norm that has no weight or no bias gets a scalar in its place."""
    return array if array.ndim else None


def _rope(p: Primitive, x: mx.array, offset: mx.array, freqs: mx.array | None = None) -> mx.array:
    dims, traditional, base, scale, forward = p.state
    _require(forward)
    base = base if freqs is None else None
    return mx.fast.rope(x, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs)


def _attention(p: Primitive, q: mx.array, k: mx.array, v: mx.array, *rest: mx.array) -> mx.array:
    scale, causal, has_sinks, *window, has_logsumexp, _ = p.state  # Windows came with MLX 0.32.5.
    _require(not has_logsumexp)
    options = {"window_size": window[0]} if window and window[0] >= 0 else {}
    mask, sinks = "causal" if causal else rest[0] if len(rest) > has_sinks else None, rest[-1] if has_sinks else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks, **options)


def _packing(p: Primitive) -> dict[str, Any]:
    return {"group_size": p.state[0], "bits": p.state[1], "mode": _MODES[p.state[2]]}


def _quantize(p: Primitive, *inputs: mx.array) -> Any:
    packing, inverse = _packing(p), p.state[3]
    if packing["mode"] == "nvfp4" and len(inputs) > 1 + inverse:
        inputs, packing["global_scale"] = inputs[:-1], inputs[-1]
    return mx.dequantize(*inputs, dtype=p.dtype, **packing) if inverse else mx.quantize(*inputs, **packing)


def _gather_qmm(p: Primitive, *inputs: mx.array) -> mx.array:
    packing = _packing(p)
    *operands, lhs, rhs = inputs
    _require(len(operands) == 3 + (packing["mode"] == "affine"))
    return mx.gather_qmm(*operands, lhs_indices=lhs, rhs_indices=rhs, transpose=p.state[3], **packing)


_NAMESAKES = """
    Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh ArgPartition ArgSort AsStrided Ceil Conjugate Cos Cosh
    DivMod Erf ErfInv Exp Expm1 Floor Greater GreaterEqual Imag Less LessEqual Log1p LogAddExp LogicalAnd LogicalNot
    LogicalOr Matmul Maximum Minimum Multiply Negative NotEqual Partition Power Real Remainder Round Sigmoid Sign Sin
    Sinh Sort Split Square StopGradient Subtract Tan Tanh Transpose View
"""
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")

RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_NAMESAKES.split(), _namesake),
    **dict.fromkeys(("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze"), lambda p, x: x.reshape(p.shape)),
    **dict.fromkeys(("Broadcast", "BroadcastAxes", "Full"), lambda p, x, *_: mx.broadcast_to(x, p.shape)),
    "AddMM": lambda p, a, b, c: mx.addmm(c, a, b, *p.state),
    "Arange": lambda p: mx.arange(*p.state, dtype=p.dtype),
    "ArgReduce": lambda p, x: (mx.argmin, mx.argmax)[p.state[0]](x, p.state[1], keepdims=True),
    "AsType": lambda p, x: x.astype(p.dtype),
    "BitwiseBinary": lambda p, a, b: getattr(mx, _BITWISE[p.state[0]])(a, b),
    "Concatenate": lambda p, *parts: mx.concatenate(list(parts), *p.state),
    "Convolution": _convolution,
    "Divide": _divide,
    "DynamicSlice": lambda p, x, starts: mx.slice(x, starts, *p.state),
    "DynamicSliceUpdate": lambda p, *inputs: mx.slice_update(*inputs, *p.state),
    "Equal": _equal,
    "FFT": _fft,
    "Gather": _gather,
    "GatherAxis": lambda p, x, indices: mx.take_along_axis(x, indices, *p.state),
    "GatherMM": lambda p, *inputs: mx.gather_mm(*inputs),
    "GatherQMM": _gather_qmm,
    "Hadamard": lambda p, x: mx.hadamard_transform(x, *p.state),
    "LayerNorm": lambda p, x, w, b: mx.fast.layer_norm(x, _weight(w), _weight(b), *p.state),
    "Log": lambda p, x: (mx.log2, mx.log10, mx.log)[p.state[0]](x),
    "LogSumExp": lambda p, x: mx.logsumexp(x, -1, keepdims=True),
    "MaskedScatter": _masked_scatter,
    "NumberOfElements": _number_of_elements,
    "Pad": _pad,
    "Quantize": _quantize,
    "QuantizedMatmul": lambda p, *inputs: mx.quantized_matmul(*inputs, transpose=p.state[3], **_packing(p)),
    "Reduce": _reduce,
    "RMSNorm": lambda p, x, w: mx.fast.rms_norm(x, _weight(w), *p.state),
    "RoPE": _rope,
    "ScaledDotProductAttention": _attention,
    "Scan": _scan,
    "Scatter": _scatter,
    "ScatterAxis": _scatter_axis,
    "SearchSorted": lambda p, *inputs: mx.searchsorted(*inputs, side="right" if p.state[0] else "left"),
    "Select": lambda p, *inputs: mx.where(*inputs),
    "Slice": lambda p, x: x[_slices(*p.state)],
    "SliceUpdate": _slice_update,
    "Softmax": lambda p, x: mx.softmax(x, -1, precise=p.state[0]),
    "Sqrt": lambda p, x: (mx.sqrt, mx.rsqrt)[p.state[0]](x),
}
"""Each takes the primitive and its inputs."""

SIZED = frozenset(
    """
    Arange AsStrided Broadcast BroadcastAxes DynamicSlice ExpandDims FFT Flatten Full Gather Reshape Slice SliceUpdate
    Split Squeeze Unflatten
    """.split()  # noqa: SIM905
)
"""Their rules read sizes from the primitive. The other rules serve inputs of any size."""
