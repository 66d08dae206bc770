"""A gated activation, or its gradient, quantized to MXFP8 in the same pass."""

from functools import partial
from math import pi, sqrt

import mlx.core as mx

from backend_cuda.ops.formats import require_float
from backend_cuda.ops.quantize import quantize
from backend_cuda.runtime import device
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.launch import ceil_div, grid, kernel

ACTIVATIONS = ("swiglu", "geglu", "clamped_swiglu")
_GROUP, _THREADS, _STEPS = 32, 256, 2

Quantized = tuple[mx.array, mx.array]


def activate(activation: str, limit: float, gate: mx.array, up: mx.array) -> mx.array:
    """Define the activations in plain MLX."""
    if activation == "clamped_swiglu":
        gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
        return gate * mx.sigmoid(1.702 * gate) * (up + 1)
    if activation == "geglu":
        return 0.5 * gate * (1 + mx.tanh(sqrt(2 / pi) * (gate + 0.044715 * (gate * gate * gate)))) * up
    return gate * mx.sigmoid(gate) * up


def reference(activation: str, limit: float, *operands: mx.array) -> list[mx.array]:
    """Return what is quantized: the activation, or the two gradients if a cotangent follows gate and up."""
    function, wide = partial(activate, activation, limit), [each.astype(mx.float32) for each in operands]
    results = mx.vjp(function, wide[:2], wide[2:])[1] if wide[2:] else [function(*wide)]
    return [each.astype(operands[0].dtype) for each in results]


def quantized(activation: str, limit: float, *operands: mx.array) -> list[Quantized]:
    """Return the codes and scales of each result of :func:`reference`."""
    shape, dtype, size = operands[0].shape, operands[0].dtype, operands[0].size
    if activation not in ACTIVATIONS:
        raise ValueError(f"[gated_mxfp8] The activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}.")
    require_float("gated_mxfp8", dtype)
    if any((each.shape, each.dtype) != (shape, dtype) for each in operands):
        found = ", ".join(f"{each.shape} {each.dtype}" for each in operands)
        raise ValueError(f"[gated_mxfp8] The inputs must have one shape and type, but got {found}.")
    if not shape or shape[-1] % _GROUP:
        raise ValueError(f"[gated_mxfp8] The last dimension must be a multiple of {_GROUP}, but the shape is {shape}.")
    if not limit > 0:
        raise ValueError(f"[gated_mxfp8] The limit must be positive, but is {limit}.")
    results, gpu = len(operands) - 1, device.target()
    shapes = [(*shape[:-1], shape[-1] // each) for each in (4, _GROUP)] * results
    dtypes = [mx.uint32, mx.uint8] * results
    if not size:
        outputs = list(map(mx.zeros, shapes, dtypes))
    elif gpu:
        kind = ACTIVATIONS.index(activation)
        outputs = kernel(
            "gated_mxfp8", gpu, X=dtype, ACTIVATION=kind, THREADS=_THREADS, STEPS=_STEPS, RESULTS=str(results)
        )(
            operands,
            shapes,
            dtypes,
            [size // shape[-1], shape[-1], float(limit)],
            blocks=grid(1, ceil_div(size, 8 * _THREADS * _STEPS)),
            threads=_THREADS,
        )
    else:
        count("reference", "gated_mxfp8")
        rows = (each.reshape(-1, shape[-1]) for each in reference(activation, limit, *operands))
        outputs = list(map(mx.reshape, (part for each in rows for part in quantize(each, mode="mxfp8")), shapes))
    return list(zip(outputs[::2], outputs[1::2], strict=True))
