"""Time a chain of quantized layers as a script meets them, Python included, beside stock MLX."""

import time
from collections.abc import Callable, Sequence
from functools import partial, reduce

import mlx.core as mx
import mlx.nn as nn
import sides

from backend_cuda.synthetic.models import random_packed

LAYERS = 48
SHAPES = [(width, rows) for width in (1024, 5120) for rows in (1, 2, 7, 24, 100, 256)]


def microseconds(layers: Sequence[Callable[[mx.array], mx.array]], x: mx.array) -> float:
    def run() -> float:
        began = time.perf_counter()
        mx.eval(reduce(lambda y, layer: layer(y), layers, x))
        return time.perf_counter() - began

    return 1e6 * min(run() for _ in range(8)) / len(layers)


def main() -> None:
    sides.activate()
    print(f"{mx.device_info().get('device_name', 'CPU')}, MLX {mx.__version__}. Microseconds per layer, ours (stock):")

    def product(packed: list[mx.array], x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, *packed)

    for width, rows in SHAPES:
        weights = [random_packed((width, width)) for _ in range(LAYERS)]
        x, modules = mx.random.normal((rows, width)).astype(mx.bfloat16), []
        for packed in weights:
            modules.append(nn.QuantizedLinear(64, 64, bias=False))
            modules[-1].update(dict(zip(("weight", "scales", "biases"), packed, strict=True)))
        mx.eval(weights, x)
        print(f"{width}x{width}, {rows} rows:", end="")
        for name, layers in {"mx": [partial(product, each) for each in weights], "nn": modules}.items():
            ours = microseconds(layers, x)
            with sides.stock():
                print(f"  {name} {ours:.1f} ({microseconds(layers, x):.1f})", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
