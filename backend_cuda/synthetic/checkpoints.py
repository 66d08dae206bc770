"""Folders that mlx-lm and mlx-vlm load, with random weights and the synthetic tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from backend_cuda.synthetic import models, tokenizer


def write_documents(folder: Path, documents: dict[str, Any]) -> None:
    """Write each document under its name: a string as it is, and anything else as JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / name).write_text(document if isinstance(document, str) else json.dumps(document))


def text_documents(config: dict[str, Any], special: Mapping[int, str] = {}) -> dict[str, Any]:
    """Return all that a language model's folder holds beside its weights."""
    config = config | {"transformers_version": "5.8.1"}  # With none, loading a large tokenizer warns.
    documents = {"config.json": config, "chat_template.jinja": tokenizer.CHAT_TEMPLATE}
    return documents | tokenizer.documents(config["vocab_size"], special=special)


def write(folder: Path, model: nn.Module, documents: dict[str, Any]) -> None:
    """Write a model to a new folder. Its ``config.json`` gains the formats of the quantized layers."""
    folder.mkdir(parents=True)
    if formats := models.quantization(model):
        default = next(iter(formats.values()))
        documents = documents | {"config.json": documents["config.json"] | {"quantization": default | formats}}
    write_documents(folder, documents)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
