"""Time the Mamba-2 and RWKV-7 ops of mlx-lm, with their Metal kernels on CUDA and with stock MLX's plain ops."""

import inspect
import json
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import backend_cuda

backend_cuda.activate()

import mlx.core as mx  # noqa: E402
from mlx_lm.models import rwkv7, ssm  # noqa: E402

Op = Callable[..., Any]


def randoms(*shapes: tuple[int, ...]) -> list[mx.array]:
    return [mx.random.uniform(0, 0.1, shape).astype(mx.bfloat16) for shape in shapes]


def cases() -> Iterator[tuple[str, Op, Op, list[mx.array], int]]:
    """The layer shapes of Mamba-2 2.7B and RWKV-7 2.9B. The last array is the state."""
    for batch in (1, 16):
        x, mixing, heads = (batch, 1, 80, 64), (batch, 1, 1, 128), (80,)
        arrays = [*randoms(x, heads, mixing, mixing, heads, x[:3], heads), mx.zeros((batch, 80, 64, 128))]
        yield f"Mamba-2 step, batch {batch}", ssm.ssm_update, inspect.unwrap(ssm.ssm_update), arrays, 64
    scan = rwkv7.Rwkv7TimeMixing._wkv7
    for tokens, layers in ((1, 32), (512, 1)):
        arrays = randoms(*[(1, tokens, 40, 64)] * 6, (1, 40, 64, 64))
        yield f"RWKV-7, {tokens} tokens", partial(scan, None), partial(inspect.unwrap(scan), None), arrays, layers


def microseconds(op: Op, arrays: list[mx.array], calls: int) -> float:
    """Return the wall time per call, Python included, of a chain that is evaluated once, as a model's layers are."""

    def once() -> float:
        start, state, outputs = perf_counter(), arrays[-1], []
        for _ in range(calls):
            y, state = op(*arrays[:-1], state)
            outputs.append(y)
        mx.eval(outputs, state)
        return 1e6 * (perf_counter() - start) / calls

    return median([once() for _ in range(7)][2:])


def main() -> None:
    for name, ours, stock, arrays, calls in cases():
        ours_us, stock_us = (round(microseconds(op, arrays, calls), 1) for op in (ours, stock))
        print(json.dumps({"op": name, "us": ours_us, "stock_us": stock_us, "speedup": round(stock_us / ours_us, 1)}))


if __name__ == "__main__":
    main()
