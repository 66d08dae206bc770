"""Time decoding in the ways that `edge0-cuda bench` leaves out, beside stock MLX, in tokens per second."""

import argparse
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import sides
from mlx_lm.generate import speculative_generate_step

from backend_cuda.cli import timing
from backend_cuda.synthetic import models
from backend_cuda.synthetic.configs import CONFIGS


def cases(model: Any, draft: Any) -> dict[str, Callable[[], float]]:
    """With random weights, no drafted token is accepted."""

    def decode(**options: Any) -> float:
        return timing.decode(model, timing.SHORT, **options)

    prompt = timing.prompt(timing.SHORT)
    return {
        "decode": decode,
        "prefill": lambda: timing.prefill(model),
        "op by op": mock.patch.dict(os.environ, EDGE0_STEP="0")(decode),
        "batch 32": lambda: timing.decode_batch(model, 32),
        "speculative": lambda: timing.rate(speculative_generate_step(prompt, model, draft, num_draft_tokens=3)),
        "8-bit KV cache": lambda: decode(kv_bits=8, quantized_kv_start=0),
    }


def report(label: str, timers: dict[str, Callable[[], float]]) -> None:
    for case, timer in timers.items():
        try:
            print(f"{label}, {case}: {timer():,.0f}", flush=True)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            print(f"{label}, {case}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(CONFIGS))
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--no-stock", action="store_true", help="skip stock MLX, which compiles for minutes")
    args = parser.parse_args()
    sides.activate()
    print(f"{mx.device_info().get('device_name', 'CPU')}, MLX {mx.__version__}, {args.model}, {args.bits} bits")
    draft = models.build("smollm2-135m", vocab_size=CONFIGS[args.model]["vocab_size"])
    timers = cases(models.build(args.model, args.bits), draft)
    report("ours", timers)
    if not args.no_stock:
        with sides.stock():
            report("stock", timers)


if __name__ == "__main__":
    main()
