"""Time the kernels that mix a prompt's tokens.

Attention runs beside stock MLX's: the first call with a new length, and the calls after it. The gated delta rule runs
as the chunked kernel and as the sequential one.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpu_timer
import mlx.core as mx

import backend_cuda
from backend_cuda.ops.gated_delta_launch import DeltaLaunch
from backend_cuda.runtime import device, stock

Call = Callable[[], Any]


class Attention(NamedTuple):
    heads: int
    key_heads: int
    width: int
    queries: int
    keys: int
    window: int | None = None

    def __str__(self) -> str:
        window = f", a window of {self.window}" if self.window else ""
        return f"{self.heads} x {self.width}, {self.queries:,} queries, {self.keys:,} keys{window}"


class Delta(NamedTuple):
    key_heads: int
    heads: int
    per_channel: bool
    tokens: int

    def __str__(self) -> str:
        return f"{self.heads} x 128, {'per-channel' if self.per_channel else 'scalar'} decay, {self.tokens:,} tokens"


ATTENTION = [
    Attention(32, 8, 128, 64, 264),
    Attention(32, 8, 128, 256, 456),
    Attention(32, 8, 128, 2000, 2000),
    Attention(32, 8, 128, 20, 8000),
    Attention(32, 8, 128, 1500, 9700),
    Attention(64, 8, 64, 2000, 2127, window=128),
    Attention(16, 2, 256, 2048, 2048),
    Attention(16, 2, 256, 2048, 32768),
]
DELTA = [Delta(*heads, tokens) for heads in ((16, 32, False), (16, 16, True)) for tokens in (64, 256, 2048)]
REPEATS = 5


def attention_call(function: Callable[..., mx.array], case: Attention, extra: int) -> Call:
    """Return a call with ``extra`` more queries and keys than the case has."""
    queries, keys = case.queries + extra, case.keys + extra
    q = mx.random.normal((1, queries, case.heads, case.width)).astype(mx.bfloat16).swapaxes(1, 2)
    k, v = (mx.random.normal((1, case.key_heads, keys, case.width)).astype(mx.bfloat16) for _ in range(2))
    mx.eval(q, k, v)
    window = {"window_size": case.window} if case.window else {}
    return partial(function, q, k, v, scale=case.width**-0.5, mask="causal", **window)


def time_attention(case: Attention) -> dict[str, float]:
    figures = {}
    for name, function in {"ours": mx.fast.scaled_dot_product_attention, "stock": stock.attention}.items():
        mx.eval(attention_call(function, case, -1)())  # This compiles the kernels.
        call = attention_call(function, case, 0)
        began = time.perf_counter()
        mx.eval(call())
        figures[f"{name} new"] = 1e6 * (time.perf_counter() - began)
        figures[f"{name} again"] = gpu_timer.time_mlx([call] * REPEATS)
    return figures


def time_delta(case: Delta, width: int = 128) -> dict[str, float]:
    rows = (1, case.tokens, case.heads)
    q, k = ((mx.random.normal((1, case.tokens, case.key_heads, width)) / width**0.5) for _ in range(2))
    v, beta = mx.random.normal((*rows, width)), mx.random.uniform(shape=rows)
    q, k, v, beta = (each.astype(mx.bfloat16) for each in (q, k, v, beta))
    g = mx.random.uniform(0.8, 1, (*rows, width) if case.per_channel else rows)
    operands = q, k, v, g, beta, mx.random.normal((1, case.heads, width, width))
    mx.eval(operands)
    dtypes = tuple(each.dtype for each in operands)
    shape = case.key_heads, case.heads, width, width, case.per_channel, case.tokens
    figures = {}
    for name in ("chunked", "sequential"):
        launch = DeltaLaunch(dtypes, *shape, device.target(), may_chunk=name == "chunked")
        figures[name] = gpu_timer.time_mlx([partial(launch, *operands, None)] * REPEATS)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    path = parser.parse_args().json
    backend_cuda.activate()
    results: dict[str, Any] = {"card": mx.device_info()["device_name"], "mlx": mx.__version__}
    print(f"{results['card']}, MLX {results['mlx']}. Microseconds:")

    def report(table: str, case: Attention | Delta, figures: dict[str, float]) -> None:
        results.setdefault(table, {})[str(case)] = {name: round(us, 1) for name, us in figures.items()}
        print(f"{case!s:52}", *(f"{name} {us:9,.1f} " for name, us in figures.items()), flush=True)
        if path:
            path.write_text(json.dumps(results, indent=1))

    for delta in DELTA:
        report("delta", delta, time_delta(delta))
    for attention in ATTENTION:
        report("attention", attention, time_attention(attention))


if __name__ == "__main__":
    main()
