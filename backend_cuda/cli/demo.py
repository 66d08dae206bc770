"""Fetch a small real model, quantize it to 4 bits and stream an answer."""

import argparse
from typing import Any

import backend_cuda
from backend_cuda.cli import CommandError, select_backend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face name (default: %(default)s)")
    parser.add_argument("--prompt", default="Explain in three sentences why the sky is blue.")
    parser.add_argument("--max-tokens", type=int, default=96)


def load(name: str) -> tuple[Any, Any]:
    """Return the model, quantized in memory unless it already is, and its tokenizer."""
    from mlx_lm.utils import load as load_checkpoint
    from mlx_lm.utils import quantize_model

    try:
        model, tokenizer, config = load_checkpoint(name, return_config=True)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the model {name!r}: {error}") from error
    if "quantization" not in config:
        model, _ = quantize_model(model, config, group_size=64, bits=4)
    return model, tokenizer


def run(args: argparse.Namespace) -> None:
    if args.max_tokens < 1:
        raise CommandError("--max-tokens must be at least 1")
    backend = select_backend()

    from mlx_lm import generate, stream_generate

    model, tokenizer = load(args.model)
    prompt = args.prompt
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    print("Warming up (the first run compiles kernels)...", flush=True)
    generate(model, tokenizer, prompt, max_tokens=4 if backend == "cuda" else 1)
    print(f"\n> {args.prompt}\n")
    for response in stream_generate(model, tokenizer, prompt, max_tokens=args.max_tokens):
        print(response.text, end="", flush=True)
    print(f"\n\n{response.generation_tps:.1f} tok/s (prompt: {response.prompt_tps:.1f} tok/s) on the {backend} backend")
    if kernels := backend_cuda.stats()["kernels"]:
        print("Kernels:", ", ".join(kernels))
