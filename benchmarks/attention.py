"""Time attention over a prompt beside stock MLX: the first call with a new length, and the calls after it."""

import time
from collections.abc import Callable
from functools import partial

import gpu_timer
import mlx.core as mx

import backend_cuda
from backend_cuda.runtime import stock

CASES = [
    # Heads, key heads, width, queries, keys, window
    (32, 8, 128, 30, 30, None),
    (32, 8, 128, 300, 300, None),
    (32, 8, 128, 2000, 2000, None),
    (32, 8, 128, 20, 8000, None),
    (32, 8, 128, 1500, 9700, None),
    (64, 8, 64, 2000, 2127, 128),
    (16, 2, 256, 2048, 2048, None),
    (16, 2, 256, 2048, 32768, None),
]


def call_of(function: Callable[..., mx.array], case: tuple, extra: int) -> Callable[[], mx.array]:
    heads, key_heads, width, queries, keys, window = case
    q = mx.random.normal((1, queries + extra, heads, width)).astype(mx.bfloat16).swapaxes(1, 2)
    k = mx.random.normal((1, key_heads, keys + extra, width)).astype(mx.bfloat16)
    ages = mx.arange(keys - queries, keys + extra)[:, None] - mx.arange(keys + extra)
    mask = (ages >= 0) & (ages < window) if window else "causal"
    mx.eval(q, k, mask)
    return partial(function, q, k, k, scale=width**-0.5, mask=mask)


def main() -> None:
    backend_cuda.activate()
    print(f"{mx.device_info()['device_name']}, MLX {mx.__version__}. Microseconds for a new length, and then:")
    for case in CASES:
        print(f"{case!s:40}", end="")
        for name, function in {"ours": mx.fast.scaled_dot_product_attention, "stock": stock.attention}.items():
            mx.eval(call_of(function, case, 8)())  # This compiles the kernels.
            call, began = call_of(function, case, 0), time.perf_counter()
            mx.eval(call())
            first = 1e6 * (time.perf_counter() - began)
            print(f"  {name} {first:8,.0f} {gpu_timer.time_mlx([call] * 3):7,.0f}", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
