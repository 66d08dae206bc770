"""Fetch a small real model, quantize it to 4 bits and stream an answer."""

import argparse
import re
import sys
from typing import Any

import backend_cuda
from backend_cuda.cli import CommandError, checks, select_backend
from backend_cuda.cli.errors import blaming

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name (default: %(default)s)")
    parser.add_argument("--prompt", default="Explain in three sentences why the sky is blue.")
    parser.add_argument("--max-tokens", type=int, default=96)


def load(name: str, quantize: bool = True) -> tuple[Any, Any]:
    """Return the model, by default quantized in memory unless it already is, and its tokenizer."""
    from mlx_lm.utils import load as load_checkpoint
    from mlx_lm.utils import quantize_model

    folder = checks.path(name)
    with blaming(f"load the model {name!r}", OSError):
        if folder.is_dir():
            checks.model_folder(folder)
        elif folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII):
            raise ValueError(f"there is no such folder. Give a model's folder, or a Hugging Face name such as {MODEL}")
        try:
            model, tokenizer, config = load_checkpoint(str(folder), return_config=True)
        except TypeError:
            if folder.is_dir():
                checks.config_numbers(folder)
            raise
        if quantize and "quantization" not in config:
            model, _ = quantize_model(model, config, group_size=64, bits=4)
    return model, tokenizer


def run(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise CommandError("--max-tokens must be at least 1")
    if not args.prompt.strip():
        raise CommandError("--prompt must not be empty")
    if re.search("[\ud800-\udfff]", args.prompt):
        raise CommandError(f"--prompt is not {sys.getfilesystemencoding()} text. Check your terminal's encoding.")
    backend = select_backend()

    from mlx_lm import generate, stream_generate

    model, tokenizer = load(args.model)
    if tokenizer.chat_template:
        with blaming(f"apply the chat template of {args.model!r}"):
            messages = [{"role": "user", "content": args.prompt}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    else:
        prompt = tokenizer.encode(args.prompt)
    if not prompt:
        raise CommandError("this model's tokenizer and chat template make no tokens of the prompt")
    print("Warming up (the first run compiles kernels)...", flush=True)
    generate(model, tokenizer, prompt, max_tokens=4 if backend == "cuda" else 1)
    print(f"\n> {args.prompt}\n")
    for response in stream_generate(model, tokenizer, prompt, max_tokens=args.max_tokens):
        print(response.text, end="", flush=True)
    print(f"\n\n{response.generation_tps:.1f} tok/s (prompt: {response.prompt_tps:.1f} tok/s) on the {backend} backend")
    if kernels := backend_cuda.stats()["kernels"]:
        print("Kernels:", ", ".join(kernels))
