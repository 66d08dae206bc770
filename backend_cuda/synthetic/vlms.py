"""mlx-vlm's models with random weights made on the device, and processors that need no network."""

import copy
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from backend_cuda.synthetic import checkpoints, models, tokenizer
from backend_cuda.synthetic.vlm_configs import Published

_LANGUAGE = "language_model."
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def documents(published: Published) -> dict[str, Any]:
    """Return all that the model's folder holds beside its weights."""
    ids = {attribute: tokenizer.END_OF_TURN + 1 + index for index, attribute in enumerate(published.tokens)}
    vocabulary = published.config.get("text_config", published.config)["vocab_size"]
    config = copy.deepcopy(published.config) | {f"{attribute}_id": index for attribute, index in ids.items()}
    config |= {"vocab_size": vocabulary, "eos_token_id": [tokenizer.END_OF_TURN]}
    special = {ids[attribute]: token for attribute, token in published.tokens.items()}
    files = checkpoints.text_documents(config, special) | published.documents
    files["tokenizer_config.json"]["extra_special_tokens"] = published.tokens
    return files | {"chat_template.jinja": _TEMPLATE.replace("IMAGE", published.image)}


def build(published: Published, bits: int = 4) -> tuple[nn.Module, Any]:
    """Return what ``mlx_vlm.load`` would. Only the language model is quantized, and it is not if ``bits`` is 16."""
    from mlx_vlm.utils import load_processor

    files = documents(published)
    model = _model(files["config.json"], bits)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_documents(Path(folder), files)
        return model, load_processor(Path(folder), eos_token_ids=[tokenizer.END_OF_TURN])


def write_checkpoint(folder: Path, published: Published, bits: int = 4) -> None:
    """Write the same as a new folder that ``mlx_vlm.load`` takes."""
    files = documents(published)
    checkpoints.write(folder, _model(files["config.json"], bits), files)


def in_mlx_lm(published: Published, model: nn.Module) -> nn.Module:
    """Return mlx-lm's version of a model's language model, on the same arrays."""
    config = documents(published)["config.json"]
    if config["model_type"] == "smolvlm":
        config = config["text_config"]
    architecture = import_module(f"mlx_lm.models.{config['model_type']}")
    twin = architecture.Model(architecture.ModelArgs.from_dict(config))
    formats = {_bare(path): packing for path, packing in models.quantization(model).items()}
    nn.quantize(twin, class_predicate=lambda path, _: formats.get(_bare(path), False))
    weights = {_bare(path): array for path, array in tree_flatten(model.language_model.parameters())}
    twin.load_weights([(path, weights[_bare(path)]) for path, _ in tree_flatten(twin.parameters())])
    return twin.eval()


def _bare(path: str) -> str:
    return path.removeprefix(_LANGUAGE).removeprefix("model.")


def _model(config: dict[str, Any], bits: int) -> nn.Module:
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    config = copy.deepcopy(config)
    architecture, _ = get_model_and_args(config)
    settings = architecture.ModelConfig.from_dict(config)
    model = architecture.Model(update_module_configs(settings, architecture, config, ["text", "vision"]))
    return models.randomized(model, bits, mx.bfloat16, within=_LANGUAGE)
