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
from typing import Any, Literal, NamedTuple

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
    mask: Literal["causal", "padded", "unmasked"] = "causal"
    batch: int = 1
    dtype: mx.Dtype = mx.bfloat16
    value_width: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.heads} x {self.width}", f"{self.queries:,} queries", f"{self.keys:,} keys"]
        parts += [f"a window of {self.window}"] * bool(self.window) + [f"a batch of {self.batch}"] * (self.batch > 1)
        return ", ".join(parts + [self.mask] * (self.mask != "causal") + ["float32"] * (self.dtype == mx.float32))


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
    Attention(16, 16, 64, 1024, 1024, mask="unmasked"),  # Qwen3-VL's tower
    Attention(16, 16, 72, 4096, 4096, mask="unmasked"),  # SigLIP
    Attention(16, 16, 80, 4096, 4096, mask="unmasked"),  # Qwen2-VL's tower
    Attention(24, 24, 128, 1280, 1280, mask="unmasked"),  # FLUX, 512 pixels square
    Attention(12, 12, 32, 128, 128, mask="padded", batch=32, dtype=mx.float32),  # MiniLM
    Attention(12, 12, 64, 512, 512, mask="padded", batch=8, dtype=mx.float32),  # BERT
    Attention(16, 16, 192, 2048, 2048, dtype=mx.float32, value_width=128),  # Edge0-8B
    Attention(16, 16, 192, 20, 8000, dtype=mx.float32, value_width=128),
]
DELTA = [Delta(*heads, tokens) for heads in ((16, 32, False), (16, 16, True)) for tokens in (64, 256, 2048)]
REPEATS = 5


def attention_call(function: Callable[..., mx.array], case: Attention, extra: int) -> Call:
    """Return a call with ``extra`` more queries and keys than the case has."""
    queries, keys = case.queries + extra, case.keys + extra

    def operand(heads: int, tokens: int, width: int, by_token: bool) -> mx.array:
        shape = (case.batch, tokens, heads, width) if by_token else (case.batch, heads, tokens, width)
        values = mx.random.normal(shape).astype(case.dtype)
        return values.swapaxes(1, 2) if by_token else values

    q, is_cached = operand(case.heads, queries, case.width, by_token=True), case.mask == "causal"
    k, v = (operand(case.key_heads, keys, each, not is_cached) for each in (case.width, case.value_width or case.width))
    padding = mx.arange(keys) < keys - mx.arange(case.batch).reshape(-1, 1, 1, 1)
    mask = {"causal": "causal", "padded": padding, "unmasked": None}[case.mask]
    mx.eval(q, k, v, mask)
    window = {"window_size": case.window} if case.window else {}
    return partial(function, q, k, v, scale=case.width**-0.5, mask=mask, **window)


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
        print(f"{case!s:72}", *(f"{name} {us:9,.1f} " for name, us in figures.items()), flush=True)
        if path:
            path.write_text(json.dumps(results, indent=1))

    for delta in DELTA:
        report("delta", delta, time_delta(delta))
    for attention in ATTENTION:
        report("attention", attention, time_attention(attention))


if __name__ == "__main__":
    main()
