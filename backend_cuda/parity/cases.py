"""Seeded inputs for every op and format. Equal seeds give equal tensors, which a recording stores once."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from backend_cuda.parity.recording import Case, Tensor

DTYPES = ("float32", "bfloat16", "float16")
FORMATS: dict[str, dict[str, Any]] = {
    **{f"{b}bit-g{g}": {"group_size": g, "bits": b} for b in (2, 3, 4, 5, 6, 8) for g in (32, 64, 128)},
    "mxfp4": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    "mxfp8": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
    "nvfp4": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
}
_EXPERTS, _ROWS, _WIDTH = 4, 16, 256
_SCALE_CODES = {"mxfp4": (122, 127), "mxfp8": (115, 120), "nvfp4": (2, 50)}


def op_cases() -> Iterator[Case]:
    """Yield every case but the whole models, with no outputs yet."""
    for (name, format), dtype in product(FORMATS.items(), DTYPES):
        yield Case("quantize", f"{name} {dtype}", format, {"w": Tensor.of(_unambiguous(**format), dtype)})
    # The dtypes take turns, so that each meets every bit width and every group size.
    variants = [(name, DTYPES[(i + i // 3) % 3]) for i, name in enumerate(FORMATS)]
    for name, dtype in dict.fromkeys([*variants, *product(["4bit-g64"], DTYPES)]):
        weights = _weights(dtype, **FORMATS[name])
        options = FORMATS[name] | ({"dtype": dtype} if "mode" in FORMATS[name] else {})
        yield Case("dequantize", f"{name} {dtype}", options, _select(weights, np.s_[0, :2]))
        yield from _products(f"{name} {dtype}", FORMATS[name], weights, dtype)
    format = FORMATS["4bit-g64"]
    yield from _products("4bit-g64 float32, bfloat16 scales", format, _weights("bfloat16", **format), "float32")
    for dtype, per_channel in product(DTYPES[:2], (False, True)):
        yield _gated_delta(dtype, per_channel)


def _normal(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Tensor:
    return Tensor.of(np.random.default_rng(seed).normal(size=shape), dtype)


def _select(weights: dict[str, Tensor], index: Any) -> dict[str, Tensor]:
    return {name: Tensor(each.data[index], each.dtype) for name, each in weights.items()}


def _unambiguous(group_size: int, bits: int, mode: str = "affine") -> np.ndarray:
    """Return weights that every device and version packs alike: near their codes, and spanning each group's range.

    Elsewhere the quantizers differ in ties, in the sign of zero and in how they round a shared exponent.
    """
    rng = np.random.default_rng(0)
    if mode == "affine":
        top = 2**bits - 1
        codes = rng.integers(1, top, (_WIDTH // group_size, group_size)).astype(float)
        codes += rng.uniform(-0.2, 0.2, codes.shape) * (bits < 8)  # bfloat16 has no room for more.
        codes[:, 3], codes[:, -5] = 0, top
        steps = 2.0 ** -rng.integers(4, 9, (len(codes), 1)) * (-1) ** np.arange(len(codes))[:, None]
        return ((codes - top // 2) * steps).reshape(2, -1)
    grid = [0.5, 1, 1.5, 2, 3, 4] if bits == 4 else [m * 2.0**e for m in range(8, 16) for e in range(-8, 5)]
    values = rng.choice(grid, (_WIDTH // 32, 32)) * rng.uniform(0.99, 1.01, (_WIDTH // 32, 32))
    values[:, 3::16] = 6 if bits == 4 else 448
    scales = 2.0 ** -rng.integers(2, 6, (len(values), 1))
    if mode == "nvfp4":
        scales *= rng.integers(8, 16, scales.shape) / 8
    else:
        values[:, 3::16] *= 0.98
    return (values * scales * rng.choice([-1, 1], values.shape)).reshape(2, -1)


def _weights(dtype: str, group_size: int, bits: int, mode: str = "affine") -> dict[str, Tensor]:
    rng = np.random.default_rng(bits)
    packed = rng.integers(0, 256, (_EXPERTS, _ROWS, _WIDTH * bits // 8), np.uint8)
    groups = (_EXPERTS, _ROWS, _WIDTH // group_size)
    if mode == "mxfp8":
        packed[packed % 128 == 127] = 0  # NaN.
    w = Tensor.of(packed.view(np.uint32))
    if mode != "affine":
        return {"w": w, "scales": Tensor.of(rng.integers(*_SCALE_CODES[mode], groups, np.uint8))}
    span = rng.uniform(0.5, 1.5, groups) * rng.choice([-1, 1], groups)
    biases = -span * rng.uniform(0.4, 0.6, groups)
    return {"w": w, "scales": Tensor.of(span / 2**bits, dtype), "biases": Tensor.of(biases, dtype)}


def _products(label: str, format: dict[str, Any], stack: dict[str, Tensor], dtype: str) -> Iterator[Case]:
    matrix = {name: Tensor(each.data.reshape(_EXPERTS * _ROWS, -1), each.dtype) for name, each in stack.items()}
    for rows in (1, 33):
        yield Case("quantized_matmul", f"{label}, M={rows}", format, {"x": _normal((rows, _WIDTH), dtype), **matrix})
    inputs = {"x": _normal((1, _EXPERTS * _ROWS), dtype), **matrix}
    yield Case("quantized_matmul", f"{label}, transpose=False", format | {"transpose": False}, inputs)
    inputs = {
        "x": _normal((1, 1, 1, _WIDTH), dtype),
        "rhs_indices": Tensor.of(np.array([[3, 0, 2]], np.uint32)),
        **stack,
    }
    yield Case("gather_qmm", f"{label}, one token", format, inputs)
    routes = Tensor.of(np.repeat([0, 1, 3], [20, 1, 12]), "uint32")
    inputs = {"x": _normal((33, 1, _WIDTH), dtype), "rhs_indices": routes, **stack}
    yield Case("gather_qmm", f"{label}, sorted", format | {"sorted_indices": True}, inputs)


def _gated_delta(dtype: str, per_channel: bool) -> Case:
    rng = np.random.default_rng(0)
    batch, tokens, heads, dk, dv = 2, 5, 2, 32, 8
    values = {
        "q": rng.normal(size=(batch, tokens, 1, dk)) / dk**0.5,
        "k": rng.normal(size=(batch, tokens, 1, dk)) / dk**0.5,
        "v": rng.normal(size=(batch, tokens, heads, dv)),
        "beta": rng.uniform(size=(batch, tokens, heads)),
        "state": rng.normal(size=(batch, heads, dv, dk)),
        "g": rng.uniform(0.7, 1, (batch, tokens, heads, dk)[: 3 + per_channel]),
    }
    inputs = {name: Tensor.of(each, dtype) for name, each in values.items()}
    if per_channel:
        return Case("gated_delta", f"{dtype}, decay per channel", {}, inputs)
    mask = Tensor.of(np.arange(tokens) >= np.array([[0], [2]]))
    return Case("gated_delta", f"{dtype}, decay per head, masked", {}, inputs | {"mask": mask})
