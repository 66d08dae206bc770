"""Models in plain MLX, which belong to no package."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import mlx.core as mx
import mlx.nn as nn
import tuple_cache_llama as example
from figures import Figure, milliseconds, rate

from backend_cuda.synthetic import models

_PROMPT_TOKENS, _CALLS = 32, 50


def _decode(loop: Callable[[example.Llama, mx.array], Iterator[int]], model: example.Llama) -> float:
    return rate(loop(model, mx.arange(_PROMPT_TOKENS)))


def llama(tiny: bool) -> Iterator[Figure]:
    def build(bits: int = 4, fast: bool = True) -> example.Llama:
        return models.randomized(example.Llama(example.SIZES["tiny" if tiny else "1b"], fast), bits, mx.bfloat16)

    def figure(name: str, model: example.Llama, loop: Callable = example.generate, op_by_op: bool = False) -> Figure:
        return Figure(name, "tok/s", partial(_decode, loop, model), warm_ups=2, op_by_op=op_by_op)

    yield figure("decode, 4-bit", build(), op_by_op=True)
    yield figure("decode, bfloat16", build(16), op_by_op=True)
    yield figure("decode, 4-bit, attention spelled out", build(fast=False))
    yield figure("decode, 4-bit, layer by layer", build(), example.Llama.generate)


class Convolutional(nn.Module):
    """A classifier of 32 by 32 images."""

    def __init__(self, widths: tuple[int, ...] = (3, 32, 64, 128)) -> None:
        super().__init__()
        self.stages = [
            nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm(after), nn.ReLU(), nn.MaxPool2d(2))
            for before, after in pairwise(widths)
        ]
        self.head = nn.Linear(widths[-1], 10)

    def __call__(self, x: mx.array) -> mx.array:
        for stage in self.stages:
            x = stage(x)
        return self.head(x.mean(axis=(1, 2)))


def _forward(model: nn.Module, x: mx.array, calls: int) -> float:
    return 1000 * calls / sum(milliseconds(lambda: mx.eval(model(x))) for _ in range(calls))


def small_networks(tiny: bool) -> Iterator[Figure]:
    perceptron = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    for name, model, shape in (("MLP", perceptron, (784,)), ("CNN", Convolutional(), (32, 32, 3))):
        x = mx.random.normal((2 if tiny else 64, *shape))
        forward = partial(_forward, models.randomized(model, 16, mx.float32), x, 2 if tiny else _CALLS)
        yield Figure(f"{name}, a batch of 64", "calls/s", forward, op_by_op=True)
