"""Time Edge0's own engine and sampler on a checkpoint, in one load, and print JSON.

edge0-cuda checkpoint 8b /tmp/edge0-8b --size full
EDGE0_BACKEND=cuda python benchmarks/edge0_engine.py /tmp/edge0-8b --long-prompt 32768
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np
from edge0 import AutoEngine

import backend_cuda

_SHORT_PROMPT = 32
_SETTLING_TOKENS = 8


def prompt(engine: Any, length: int) -> list[int]:
    return np.random.default_rng(0).integers(len(engine._tok), size=length).tolist()


def generate(engine: Any, length: int, tokens: int) -> dict[str, float]:
    """Answer a random prompt with the tier's sampling defaults, ignoring the end of the turn."""
    ids, times = prompt(engine, length), []
    settings = replace(engine.cfg.gen, eos_ids=(), max_new_tokens=_SETTLING_TOKENS + tokens)
    engine.reset()
    mx.reset_peak_memory()
    start = perf_counter()
    engine.generate(ids, settings, on_token=lambda _: times.append(perf_counter()))
    return {
        "prompt_tokens": length,
        "first_token_s": times[0] - start,
        "settled_s": times[_SETTLING_TOKENS - 1] - start,
        "decode_tok_s": tokens / (times[-1] - times[_SETTLING_TOKENS - 1]),
        "peak_memory_gb": mx.get_peak_memory() / 1e9,
    }


def prefill(engine: Any, length: int) -> float:
    """Return tokens per second."""
    ids = prompt(engine, length)
    engine.reset()
    start = perf_counter()
    engine.prefill(ids)
    mx.eval(engine.next_logits())
    return length / (perf_counter() - start)


def measure(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    start = perf_counter()
    engine = AutoEngine.from_pretrained(args.folder)
    yield "load_s", perf_counter() - start
    yield "tier", engine.name
    yield "first_request", generate(engine, _SHORT_PROMPT, args.tokens)
    yield "short_context", generate(engine, _SHORT_PROMPT, args.tokens)
    yield "prefill_tokens", args.prompt
    yield "first_prefill_tok_s", prefill(engine, args.prompt)
    yield "prefill_tok_s", float(np.median([prefill(engine, args.prompt) for _ in range(3)]))
    yield "after_prefill", generate(engine, args.prompt, args.tokens)
    if args.long_prompt:
        yield "long_context", generate(engine, args.long_prompt, args.tokens)
    yield "stats", backend_cuda.stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="an Edge0 checkpoint")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens to prefill (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=200, help="tokens to time in decode (default: %(default)s)")
    parser.add_argument("--long-prompt", type=int, default=0, help="also answer a prompt of this many tokens")
    parser.add_argument("--json", type=Path, help="write the results here too, as they come")
    args = parser.parse_args()
    if min(args.prompt, args.tokens, args.long_prompt + 1) < 1:
        parser.error("token counts must be positive")
    results = {"device": mx.device_info(mx.default_device())["device_name"], "mlx": mx.__version__}
    with redirect_stdout(sys.stderr):
        for name, value in measure(args):
            results[name] = value
            if args.json:
                args.json.write_text(json.dumps(results, indent=2))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
