"""Measure a model through mlx-lm's own generation code, on whichever backend is active."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tuner.utils import linear_to_lora_layers

SHORT, LONG, LONGEST = 32, 2048, 32768
_WARM_UP, _TIMED = 24, 128


def prompt(length: int, seed: int = 0) -> mx.array:
    """Return random tokens that every vocabulary has."""
    return mx.array(np.random.default_rng(seed).integers(0, 30000, length, np.int32))


def first_token(model: Any, length: int) -> float:
    """Return the seconds from a prompt to its first token."""
    began = time.perf_counter()
    next(generate_step(prompt(length), model, max_tokens=1))
    return time.perf_counter() - began


def prefill(model: Any) -> float:
    """Return tokens per second, as mlx-lm reports them: the time includes making the first token."""
    return LONG / min(first_token(model, LONG + 1) for _ in range(4))


def decode(model: Any, context: int, **options: Any) -> float:
    return rate(generate_step(prompt(context), model, max_tokens=-1, **options))


def decode_batch(model: Any, batch: int) -> float:
    """Return the total rate of sequences that share each step, as in ``batch_generate``."""
    caches = [make_prompt_cache(model) for _ in range(batch)]
    for seed, cache in enumerate(caches):
        mx.eval(model(prompt(SHORT, seed)[None], cache=cache))
    merged = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]

    def steps(tokens: mx.array) -> Iterator[Any]:
        while True:
            before, tokens = tokens, model(tokens, cache=merged).argmax(-1)
            mx.async_eval(tokens)
            yield before.tolist()

    return batch * rate(steps(prompt(batch).astype(mx.uint32)[:, None]))


def measure(model: Any, full: bool) -> Iterator[tuple[str, float]]:
    """Yield each figure's name and value. With ``full``, the model is left with LoRA layers."""
    yield "first token (s)", first_token(model, SHORT)
    yield "decode", decode(model, SHORT)
    yield "prefill", prefill(model)
    if full:
        yield "decode at 2k", decode(model, LONG)
        yield "decode at 32k", decode(model, LONGEST)
        yield "top-p", decode(model, SHORT, sampler=make_sampler(0.7, top_p=0.95))
        yield "batch 8", decode_batch(model, 8)
        dense = {name for layer in model.layers for name, part in layer.named_modules() if _is_projection(part)}
        linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0, "keys": dense})
        mx.eval(model.eval().parameters())
        yield "LoRA", decode(model, SHORT)


def _is_projection(module: Any) -> bool:
    return type(module).__name__ in ("Linear", "QuantizedLinear")


def rate(steps: Iterator[Any]) -> float:
    """Return steps per second, after enough of them for the step to compile."""
    list(islice(steps, _WARM_UP))
    began = time.perf_counter()
    return len(list(islice(steps, _TIMED))) / (time.perf_counter() - began)
