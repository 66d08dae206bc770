"""Check paths that the user gives, before any slow work."""

import dataclasses
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from backend_cuda.cli.errors import CommandError

_JSON = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "model.safetensors.index.json",
)
_NUMBERS: dict[Any, tuple[Any, str]] = {int: (int, "a whole number"), float: (int | float, "a number")}


def path(text: str) -> Path:
    """Expand ``~``, which a shell leaves alone in quotes and after ``=``."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise CommandError(f"{Path(text).parts[0]} is no home folder. Did you mean ~/{text[1:]}?") from None


def output(text: str) -> Path:
    """Return a file that can be written."""
    file = path(text)
    if not file.parent.is_dir():
        raise CommandError(f"there is no folder {file.parent}")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise CommandError(f"cannot write to {str(file)!r}. Name a file in a folder of your own.")
    return file


def model_folder(folder: Path) -> None:
    """Name what is missing or damaged. mlx-lm would blame a repository name, a list of parameters or sentencepiece."""
    from backend_cuda.experts.files import missing_shards

    if re.search(r"\[.+]", str(folder)):
        raise ValueError("mlx-lm finds no weights in a path with square brackets. Rename the folder.")
    for name in _JSON:
        if (folder / name).exists():
            _json_object(folder / name)
    missing = missing_shards(folder)
    if not (folder / "config.json").exists():
        missing.append("config.json")
    if not any(folder.glob("model*.safetensors")):
        missing.append("model.safetensors")
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        missing.append("tokenizer.json")
    if missing:
        raise ValueError(f"the folder lacks {', '.join(missing)}. Download or copy the model again.")


def config_numbers(folder: Path) -> None:
    """Name a value of the wrong type, of which a model that fails to build names only the types."""
    from mlx_lm.utils import MODEL_REMAPPING

    config = _json_object(folder / "config.json")
    kind = MODEL_REMAPPING.get(str(config.get("model_type")), config.get("model_type"))
    if not (module := sys.modules.get(f"mlx_lm.models.{kind}")):
        return
    for field in dataclasses.fields(module.ModelArgs):
        types, words = _NUMBERS.get(field.type, (object, ""))
        if field.name in config and not isinstance(value := config[field.name], types) and value != field.default:
            raise ValueError(f"config.json gives {field.name} as {json.dumps(value)}, where {words} belongs")


def _json_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{file.name} is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ValueError(f"{file.name} holds {json.dumps(value)[:40]}, where an object in braces belongs")
    return value
