"""Fetch a small real model, quantize it to 4 bits and stream an answer."""

import argparse
import io
import json
import re
import sys
from pathlib import Path
from typing import Any

import backend_cuda
from backend_cuda.cli import CommandError, select_backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_JSON = ("config.json", "tokenizer_config.json", "model.safetensors.index.json")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name (default: %(default)s)")
    parser.add_argument("--prompt", default="Explain in three sentences why the sky is blue.")
    parser.add_argument("--max-tokens", type=int, default=96)


def load(name: str, quantize: bool = True) -> tuple[Any, Any]:
    """Return the model, by default quantized in memory unless it already is, and its tokenizer."""
    from mlx_lm.utils import load as load_checkpoint
    from mlx_lm.utils import quantize_model

    folder = Path(name).expanduser()
    try:
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII):
            _check_folder(folder)
        model, tokenizer, config = load_checkpoint(str(folder), return_config=True)
    except (KeyError, TypeError) as error:
        cause = f"a value in its JSON files is missing or of the wrong type ({error})"
        raise CommandError(f"cannot load the model {name!r}: {cause}") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise CommandError(f"cannot load the model {name!r}: {error}") from error
    if quantize and "quantization" not in config:
        model, _ = quantize_model(model, config, group_size=64, bits=4)
    return model, tokenizer


def _check_folder(folder: Path) -> None:
    """Name what is missing. mlx-lm would blame a repository name, a list of parameters or sentencepiece."""
    from backend_cuda.experts.files import missing_shards

    if not folder.is_dir():
        raise ValueError("there is no such folder. Give a model's folder, or a Hugging Face name such as " + MODEL)
    if re.search(r"\[.+]", str(folder)):
        raise ValueError("mlx-lm finds no weights in a path with square brackets. Rename the folder.")
    parsed = {name: _read_json(folder / name) for name in _JSON if (folder / name).exists()}
    missing = missing_shards(folder)
    if "config.json" not in parsed:
        missing.append("config.json")
    if not any(folder.glob("model*.safetensors")):
        missing.append("model.safetensors")
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        missing.append("tokenizer.json")
    if missing:
        raise ValueError(f"the folder lacks {', '.join(missing)}. Download or copy the model again.")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from error


def run(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise CommandError("--max-tokens must be at least 1")
    if not args.prompt.strip():
        raise CommandError("--prompt must not be empty")
    backend = select_backend()

    from mlx_lm import generate, stream_generate

    model, tokenizer = load(args.model)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": args.prompt}], add_generation_prompt=True)
    else:
        prompt = tokenizer.encode(args.prompt)
    if not prompt:
        raise CommandError("this model's tokenizer and chat template make no tokens of the prompt")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal's encoding lacks.
    print("Warming up (the first run compiles kernels)...", flush=True)
    generate(model, tokenizer, prompt, max_tokens=4 if backend == "cuda" else 1)
    print(f"\n> {args.prompt}\n")
    for response in stream_generate(model, tokenizer, prompt, max_tokens=args.max_tokens):
        print(response.text, end="", flush=True)
    print(f"\n\n{response.generation_tps:.1f} tok/s (prompt: {response.prompt_tps:.1f} tok/s) on the {backend} backend")
    if kernels := backend_cuda.stats()["kernels"]:
        print("Kernels:", ", ".join(kernels))
