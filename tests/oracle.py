"""Random quantized operands and their exact values, in NumPy's float64 and independent of MLX's decoders."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E4M3 = [(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)]
E4M3 = np.array([*_E4M3[:-1], np.nan, *(-value for value in _E4M3[:-1]), np.nan])
FORMATS = {
    **{f"{bits}bit-g{group}": ("affine", group, bits) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)},
    "mxfp4": ("mxfp4", 32, 4),
    "mxfp8": ("mxfp8", 32, 8),
    "nvfp4": ("nvfp4", 16, 4),
}
DTYPES = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}


def exact(array):
    mx.eval(array)
    return np.array(array.astype(mx.float32, stream=mx.cpu)).astype(np.float64)


def rounded(values, dtype):
    array = mx.array(np.asarray(values, np.float32)).astype(dtype, stream=mx.cpu)
    mx.eval(array)
    return array


def normal(shape, dtype=mx.bfloat16, seed=1):
    return rounded(np.random.default_rng(seed).normal(size=shape), dtype)


@dataclass
class Weights:
    packed: tuple
    keywords: dict
    dense: np.ndarray

    def matrices(self, transpose=True):
        return self.dense.swapaxes(-1, -2) if transpose else self.dense


def weights(shape, format="4bit-g64", dtype=mx.bfloat16, seed=0):
    mode, group, bits = FORMATS[format]
    rng = np.random.default_rng(seed)
    groups = (*shape[:-1], shape[-1] // group)
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    if mode == "affine":
        step = rng.uniform(0.5, 1.5, groups) * rng.choice([-1, 1], groups) / 2**bits
        extra = rounded(step, dtype), rounded(-step * 2**bits * rng.uniform(0.4, 0.6, groups), dtype)
        dense = codes * exact(extra[0]).repeat(group, -1) + exact(extra[1]).repeat(group, -1)
    else:
        codes[codes % 128 == 127] = 0
        stored = rng.integers(*{"mxfp4": (122, 127), "mxfp8": (115, 120), "nvfp4": (2, 50)}[mode], groups, np.uint8)
        scales = E4M3[stored] if mode == "nvfp4" else 2.0 ** (stored - 127.0)
        extra, dense = (mx.array(stored),), (E2M1 if bits == 4 else E4M3)[codes] * scales.repeat(group, -1)
    stream = np.unpackbits(codes[..., None], -1, bits, "little").reshape(*shape[:-1], shape[-1] * bits)
    w = mx.array(np.packbits(stream, -1, "little").view(np.uint32))
    return Weights((w, *extra), {"mode": mode, "group_size": group, "bits": bits}, dense)


def assert_accurate(out, expected, dtype=None):
    """The error may be three times that of rounding the exact result, or 2e-5 of it in float32."""
    assert out.shape == expected.shape
    assert dtype is None or out.dtype == dtype
    error = np.linalg.norm(exact(out) - expected)
    if out.dtype == mx.float32:
        assert error <= 2e-5 * np.linalg.norm(expected)
    else:
        assert error <= 3 * np.linalg.norm(exact(rounded(expected, out.dtype)) - expected)
