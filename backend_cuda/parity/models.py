"""Whole models: tiny seeded ones, whose weights are in the recording, and a user's checkpoint, whose are not."""

import hashlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load, load_model

from backend_cuda.parity.recording import Case, ParityError, Tensor

_DECODE_STEPS = 4
_TEXT = "The river rises in the mountains, crosses a wide plain and reaches the sea after three hundred miles."
_DENSE: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 48,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_ROUTED = _DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "decoder_sparse_step": 1}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _DENSE,
    "qwen3_moe": _ROUTED
    | {"mlp_only_layers": [0], "rope_theta": 1e4, "max_position_embeddings": 64, "norm_topk_prob": True},
    "qwen3_5": _ROUTED
    | {
        "shared_expert_intermediate_size": 32,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
}


def tiny_cases() -> Iterator[Case]:
    """Yield the tiny models. Routed ones run in float32 only: half precision flips close routes on any device."""
    for name, dtype in [*((name, "float32") for name in _CONFIGS), ("llama", "bfloat16")]:
        config = {"model_type": name, **_CONFIGS[name]}
        rng = np.random.default_rng(0)
        inputs = {"tokens": Tensor.of(rng.integers(0, _DENSE["vocab_size"], 40, np.int32))}
        for key, array in tree_flatten(_build(config).parameters()):
            if key.endswith(".scales"):
                span = rng.uniform(0.3, 0.6, array.shape) * rng.choice([-1, 1], array.shape)
                inputs[key] = Tensor.of(span / 15, "bfloat16")
                inputs[key.removesuffix("scales") + "biases"] = Tensor.of(-span / 2, "bfloat16")
            elif array.dtype == mx.uint32:
                inputs[key] = Tensor.of(rng.integers(0, 2**32, array.shape, np.uint32))
            elif not key.endswith(".biases"):
                inputs[key] = Tensor.of(rng.uniform(0.5, 1.5, array.shape) - key.endswith("A_log") * 3, "bfloat16")
        yield Case("model", f"{name} {dtype}", {"config": config, "dtype": dtype}, inputs)


def run_tiny(tokens: mx.array, config: dict[str, Any], dtype: mx.Dtype, **weights: mx.array) -> mx.array:
    """Return a tiny model's logits."""
    return _logits(_build(config).load_weights(list(weights.items())), tokens, dtype)


def checkpoint_case(folder: Path) -> Case:
    """Describe a run of the mlx-lm checkpoint in ``folder``."""
    options = {"sha256": _fingerprint(folder)}
    try:
        tokens = load(str(folder), lazy=True)[1].encode(_TEXT)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise ParityError(f"mlx-lm cannot load {folder}: {error}") from error
    if len(tokens) <= _DECODE_STEPS:
        raise ParityError(f"{folder} has no working tokenizer. Copy its tokenizer files there.")
    return Case("checkpoint", folder.resolve().name, options, {"tokens": Tensor.of(np.array(tokens, np.int32))})


def run_checkpoint(tokens: mx.array, sha256: str, folder: Path) -> mx.array:
    """Return a checkpoint's logits, with float32 activations: half precision would bury a bug in its noise."""
    if _fingerprint(folder) != sha256:
        raise ParityError(f"{folder} is not the checkpoint that was recorded. Give that one with --model.")
    return _logits(load_model(folder)[0], tokens, mx.float32)


def _build(config: dict[str, Any]) -> nn.Module:
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    nn.quantize(model, group_size=32, bits=4)
    return model.eval()


def _logits(model: nn.Module, tokens: mx.array, dtype: mx.Dtype) -> mx.array:
    """Prefill, then decode the last few of ``tokens`` one by one."""
    model.set_dtype(dtype)
    cache, rows = make_prompt_cache(model), []
    for chunk in mx.split(tokens[None], list(range(len(tokens) - _DECODE_STEPS, len(tokens))), axis=1):
        rows.append(model(chunk, cache=cache)[:, -1])
        mx.eval(rows[-1])
    return mx.concatenate(rows)


def _fingerprint(folder: Path) -> str:
    shards = sorted(folder.glob("model*.safetensors"))
    if not shards:
        raise ParityError(f"{folder} holds no model*.safetensors. Give the checkpoint's folder with --model.")
    digest = hashlib.sha256()
    for shard in shards:
        with shard.open("rb") as file:
            while block := file.read(2**24):
                digest.update(block)
    return digest.hexdigest()
