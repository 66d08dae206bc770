"""MLX's weight formats, as the kernels name them."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from backend_cuda.runtime.launch import C_TYPES

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
NVFP4_RANGE = 448.0 * 6.0
"""The largest scale times the largest code: what nvfp4's global scale stands for."""

_DEFAULTS = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}


@dataclass(frozen=True)
class Format:
    """How a matrix is packed. ``scale_dtype`` is that of the scales and biases that the kernel reads."""

    mode: str
    group_size: int
    bits: int
    scale_dtype: mx.Dtype

    def __str__(self) -> str:
        if self.mode == "affine":
            return f"Affine<{self.bits}, {self.group_size}, {C_TYPES[self.scale_dtype]}>"
        return "Dense" if self == DENSE else f"Minifloat<{self.bits}, {self.group_size}>"

    @property
    def keywords(self) -> dict[str, Any]:
        """The arguments that name this format to MLX."""
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def may_round_to(self, dtype: mx.Dtype) -> bool:
        """Say whether ``dtype`` is a half-precision type with the range and precision for these weights.

        Rounding each weight to it then costs as much as rounding a product's result.
        """
        if dtype not in (mx.float16, mx.bfloat16):
            return False
        if self.mode == "affine":
            return dtype == self.scale_dtype
        return dtype == mx.bfloat16 or self.mode == "nvfp4"


DENSE = Format("dense", 64, 16, mx.uint8)
"""Half-precision weights that are not quantized, and so have no scales."""


def format_of(
    op: str, w: mx.array, scales: mx.array, biases: mx.array | None, group_size: int | None, bits: int | None, mode: str
) -> Format:
    """Return the format of operands that MLX has accepted, after the checks that it leaves to its kernels."""
    default_group, default_bits = _DEFAULTS[mode]
    group_size, bits = group_size or default_group, bits or default_bits
    if mode == "affine":
        known = group_size in (32, 64, 128) and bits in (1, 2, 3, 4, 5, 6, 8)
    else:
        known = (group_size, bits) == _DEFAULTS[mode]
    if not known:
        raise ValueError(f"[{op}] Mode '{mode}' does not support group_size={group_size} with bits={bits}.")
    if w.shape[:-1] != scales.shape[:-1] or w.shape[-1] * 32 % bits:
        raise ValueError(f"[{op}] Scales of shape {scales.shape} do not match weights of shape {w.shape}.")
    stored = biases is None or (scales.dtype == biases.dtype and scales.dtype in FLOATS)
    return Format(mode, group_size, bits, scales.dtype if stored else mx.float32)


def require_float(op: str, dtype: mx.Dtype) -> None:
    """Refuse float64, which MLX accepts here and then fails to evaluate."""
    if dtype not in FLOATS:
        raise ValueError(f"[{op}] Only float32, float16 and bfloat16 are supported but got {dtype}.")


def cast(array: mx.array | None, dtype: mx.Dtype, stream: Any = None) -> Any:
    """Convert an operand that may be absent."""
    return array if array is None or array.dtype == dtype else array.astype(dtype, stream=stream)
