"""Run a case on whatever MLX is loaded, stock or patched."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import gated_delta

from backend_cuda.parity import models
from backend_cuda.parity.recording import Case, ParityError, Tensor

HALVES = ("float16", "bfloat16")


def run(case: Case, checkpoint: Path | None = None, *, wide: bool = False) -> list[Tensor]:
    """Return the outputs of ``case``. ``wide`` computes in float32 where the case says half precision."""
    arguments = case.options | {name: _array(each, wide) for name, each in case.inputs.items()}
    if "dtype" in arguments:
        arguments["dtype"] = mx.float32 if wide else getattr(mx, arguments["dtype"])
    if case.op in ("quantize", "dequantize", "quantized_matmul", "gather_qmm"):
        positional = [arguments.pop(name) for name in ("x", "w") if name in arguments]
        outputs = getattr(mx, case.op)(*positional, **arguments)
    elif case.op == "gated_delta":
        outputs = _gated_delta(**arguments)
    elif case.op == "model":
        outputs = models.run_tiny(**arguments)
    elif case.op == "checkpoint" and checkpoint:
        outputs = models.run_checkpoint(**arguments, folder=checkpoint)
    else:
        raise ParityError(f"this edge0-cuda cannot run {case.op!r}. Use the same release on both machines.")
    outputs = [outputs] if isinstance(outputs, mx.array) else outputs
    mx.eval(outputs)  # NumPy's conversion would evaluate too, but an error there aborts the process.
    return [_tensor(each) for each in outputs]


def _gated_delta(mask: mx.array | None = None, **operands: Any) -> tuple[mx.array, mx.array]:
    """Call what mlx-lm calls on this device. What it outputs for a masked token is undefined."""
    on_metal = mx.metal.is_available() and mx.default_device() == mx.gpu
    y, state = (gated_delta.gated_delta_kernel if on_metal else gated_delta.gated_delta_ops)(**operands, mask=mask)
    return y if mask is None else mx.where(mask[..., None, None], y, 0), state


def _array(tensor: Tensor, wide: bool) -> mx.array:
    if wide and tensor.dtype in HALVES:
        return mx.array(tensor.values.astype(np.float32))
    return mx.array(tensor.data).view(mx.bfloat16) if tensor.dtype == "bfloat16" else mx.array(tensor.data)


def _tensor(array: mx.array) -> Tensor:
    if array.dtype == mx.bfloat16:
        return Tensor(np.array(array.view(mx.uint16)), "bfloat16")
    return Tensor.of(np.array(array))
