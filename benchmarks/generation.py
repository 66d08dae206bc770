"""Time decoding in the ways that `edge0-cuda bench` leaves out, beside stock MLX, in tokens per second."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
import sides
from mlx_lm.generate import BatchGenerator, speculative_generate_step

from backend_cuda.cli import timing
from backend_cuda.synthetic import models
from backend_cuda.synthetic.configs import CONFIGS


def cases(model: Any, draft: Any) -> dict[str, Callable[[], float]]:
    """With random weights, no drafted token is accepted."""

    def decode(context: int = timing.SHORT, **options: Any) -> float:
        return timing.decode(model, context, **options)

    def prefill(length: int) -> float:
        return length / min(timing.first_token(model, length) for _ in range(2 if length > timing.LONG else 4))

    def batch(size: int) -> float:
        generator = BatchGenerator(model, max_tokens=1000, completion_batch_size=size, prefill_batch_size=size)
        generator.insert([timing.prompt(timing.SHORT + i % 5, i).tolist() for i in range(size)])
        with closing(generator):
            return size * timing.rate(iter(generator.next_generated, None))

    def speculative() -> float:
        return timing.rate(speculative_generate_step(timing.prompt(timing.SHORT), model, draft, num_draft_tokens=3))

    return {
        "decode": decode,
        "op-by-op": mock.patch.dict(os.environ, EDGE0_STEP="0")(decode),
        **{f"prompt-{length}": partial(prefill, length) for length in (1, 20, 200, 2049, 20000, 32768)},
        **{f"batch-{size}": partial(batch, size) for size in (2, 5, 16, 32, 64, 256)},
        "speculative": speculative,
        "kv-8": partial(decode, kv_bits=8, quantized_kv_start=0),
        "kv-4-at-8k": partial(decode, 8000, kv_bits=4, quantized_kv_start=5000),
    }


def measure(side: str, timers: dict[str, Callable[[], float]]) -> Iterator[tuple[str, float]]:
    for case, timer in timers.items():
        try:
            rate = timer()
        except (RuntimeError, ValueError, NotImplementedError) as error:
            print(f"{side}, {case}: {error}")
        else:
            print(f"{side}, {case}: {rate:,.0f}", flush=True)
            yield case, rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(CONFIGS))
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(cases(None, None))}")
    parser.add_argument("--bits", default="4", help="2 to 8, 16 for unquantized, or a recipe such as mixed_3_6")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--no-stock", action="store_true", help="skip stock MLX, which compiles for minutes")
    parser.add_argument("--json", type=Path, help="write the figures here too, as they come")
    args = parser.parse_args()
    sides.activate()
    card = mx.device_info().get("device_name", "CPU")
    print(f"{card}, MLX {mx.__version__}, {args.model}, {args.bits}, {args.dtype}")
    report = {"card": card, "mlx": mx.__version__, "mlx_lm": mlx_lm.__version__}
    report |= {"model": args.model, "bits": args.bits, "dtype": args.dtype, "generation": {}}
    draft = models.build("smollm2-135m", vocab_size=CONFIGS[args.model]["vocab_size"])
    model = models.build(args.model, int(args.bits) if args.bits.isdigit() else args.bits, getattr(mx, args.dtype))
    timers = {case: timer for case, timer in cases(model, draft).items() if case in args.cases or not args.cases}

    def run(side: str) -> None:
        for case, rate in measure(side, timers):
            report["generation"].setdefault(side, {})[case] = rate
            if args.json:
                args.json.write_text(json.dumps(report, indent=1))

    run("ours")
    if not args.no_stock:
        with sides.stock():
            run("stock")


if __name__ == "__main__":
    main()
