"""Published architectures at full size, with random weights made on the device."""

from importlib import import_module
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from backend_cuda.synthetic.configs import CONFIGS

# Scale bytes that give weights of about 0.02.
_SCALE_BYTES = {"mxfp4": 120, "mxfp8": 114, "nvfp4": 4}


def random_words(shape: tuple[int, ...]) -> mx.array:
    """Return random packed codes. No byte is 0x7f or 0xff, which are NaN in mxfp8."""
    words = mx.random.uniform(shape=shape).view(mx.uint32) * mx.array(2654435761, mx.uint32)
    return words ^ ((((words & 0x7F7F7F7F) + 0x01010101) >> 7) & 0x01010101)


def random_packed(
    shape: tuple[int, ...], group_size: int = 64, bits: int = 4, mode: str = "affine", dtype: mx.Dtype = mx.bfloat16
) -> list[mx.array]:
    """Return what ``mx.quantize`` would for a random matrix that keeps its input's size."""
    *rows, width = shape
    w, groups = random_words((*rows, width * bits // 32)), (*rows, width // group_size)
    if mode != "affine":
        return [w, mx.full(groups, _SCALE_BYTES[mode], mx.uint8)]
    scales = mx.random.uniform(0.8, 1.2, groups) * (12 / width) ** 0.5 / 2**bits
    return [w, scales.astype(dtype), (scales * (0.5 - 2 ** (bits - 1))).astype(dtype)]


def build(name: str, bits: int | str = 4, dtype: mx.Dtype = mx.bfloat16, **overrides: Any) -> nn.Module:
    """Return the model that ``CONFIGS[name]`` describes."""
    config = CONFIGS[name] | overrides
    architecture = import_module(f"mlx_lm.models.{config['model_type']}")
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    return randomized(model, bits, dtype, config.get("expert_mode"))


def randomized(
    model: nn.Module, bits: int | str, dtype: mx.Dtype, expert_mode: str | None = None, within: str = ""
) -> nn.Module:
    """Give a new model its weights.

    Every layer whose path starts with ``within`` is quantized if it can be, unless ``bits`` is 16. That may also name a
    recipe, such as ``"mixed_3_6"``.
    """

    def packing(path: str, module: nn.Module) -> bool | dict[str, Any]:
        if not hasattr(module, "to_quantized") or bits == 16 or not path.startswith(within):
            return False
        if isinstance(bits, str):
            return import_module("mlx_lm.convert").mixed_quant_predicate_builder(bits, model)(path, module)
        if expert_mode and ".experts." in path:
            return {"group_size": 32, "bits": 4, "mode": expert_mode}
        return {"group_size": 64, "bits": 8 if path.endswith((".gate", "router", "expert_gate")) else bits}

    # These build lazy arrays, which are replaced below before anything evaluates them.
    nn.quantize(model, class_predicate=packing)
    model.set_dtype(dtype)
    mx.random.seed(0)
    for module in model.modules():
        if "scales" in module:
            shape = (*module.scales.shape[:-1], module.scales.shape[-1] * module.group_size)
            packed = random_packed(shape, module.group_size, module.bits, module.mode, dtype)
            module.update(dict(zip(("weight", "scales", "biases"), packed, strict=False)))
            mx.eval(packed)
        elif "weight" in module and module.weight.ndim > 1 and module.weight.shape[-1] > 4:
            module.weight = (mx.random.normal(module.weight.shape) / module.weight.shape[-1] ** 0.5).astype(dtype)
            mx.eval(module.weight)
    mx.eval(model.parameters())
    model.eval()
    return model


def quantization(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Return the format of each quantized layer, by its path."""
    return {
        path: {name: getattr(module, name) for name in ("group_size", "bits", "mode")}
        for path, module in model.named_modules()
        if "scales" in module
    }
