"""Measure a model through mlx-lm's own generation code, on whichever backend is active.

Run as a file, with names of synthetic models, it measures whichever version of this package is on ``PYTHONPATH``.
"""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step, generation_stream
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tuner.utils import linear_to_lora_layers

import backend_cuda
from backend_cuda.synthetic import models

SHORT, LONG, LONGEST = 32, 2048, 32768
HISTORY = 200
"""The tokens that a cache holds before a turn."""
TURNS = (64, 256)
NEW_LENGTHS = (range(35, 40), range(148, 153), range(698, 703))
"""Turns that are timed the first time that they are met. Each range gives one figure."""
_ANSWER = 8
_WARM_UP_STEPS, _TIMED_STEPS = 24, 128
_WARM_UP_RUNS, _TIMED_RUNS = 3, 5


def prompt(length: int, seed: int = 0) -> mx.array:
    """Return random tokens that every vocabulary has."""
    return mx.array(np.random.default_rng(seed).integers(0, 30000, length, np.int32))


def first_token(model: Any, length: int, **options: Any) -> float:
    """Return the seconds from a prompt to its first token."""
    began = time.perf_counter()
    next(generate_step(prompt(length), model, max_tokens=1, **options))
    return time.perf_counter() - began


def prefill(model: Any) -> float:
    """Return tokens per second, as mlx-lm reports them: the time includes making the first token."""
    return LONG / min(first_token(model, LONG + 1) for _ in range(4))


def prefill_memory(model: Any) -> float:
    """Return MLX's peak bytes, weights included, while a long prompt is read."""
    _wait_for_gpu()
    gc.collect()
    mx.reset_peak_memory()
    first_token(model, LONG + 1)
    return float(mx.get_peak_memory())


def more_tokens(model: Any, length: int) -> float:
    """Return the seconds until the logits of one call that adds ``length`` tokens to a fresh history."""
    cache, tokens = make_prompt_cache(model), prompt(length, seed=1)[None]
    mx.eval(model(prompt(HISTORY)[None], cache=cache), tokens)
    _wait_for_gpu()
    began = time.perf_counter()
    mx.eval(model(tokens, cache=cache))
    return time.perf_counter() - began


def follow_up(model: Any, length: int) -> float:
    """Return the seconds to the first token of a chat's second turn, which finds the first in its prompt cache."""
    cache = make_prompt_cache(model)
    list(generate_step(prompt(HISTORY, seed=1), model, max_tokens=_ANSWER, prompt_cache=cache))
    _wait_for_gpu()
    return first_token(model, length, prompt_cache=cache)


def later_request(model: Any, length: int) -> float:
    """Return the seconds to the first token of a request that finds the GPU idle."""
    _wait_for_gpu()
    return first_token(model, length)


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
    compiled_before = _kernels_compiled()
    yield "first token (s)", first_token(model, SHORT)
    yield "kernels compiled for it", _kernels_compiled() - compiled_before
    yield "decode", decode(model, SHORT)
    yield "prefill", prefill(model)
    yield "peak memory (GB)", prefill_memory(model) / 1e9
    for length in TURNS:
        yield f"{length} more tokens (ms)", _median_ms(more_tokens, model, length)
    yield "follow-up turn (ms)", _median_ms(follow_up, model, TURNS[0])
    yield "later request (ms)", _median_ms(later_request, model, SHORT)
    slowest = 0.0
    for lengths in NEW_LENGTHS:
        seconds = [more_tokens(model, length) for length in lengths]
        slowest = max(slowest, *seconds)
        yield f"{median(lengths)} more tokens, new (ms)", 1000 * median(seconds)
    yield "slowest new length (ms)", 1000 * slowest
    if full:
        yield "decode at 2k", decode(model, LONG)
        yield "decode at 32k", decode(model, LONGEST)
        yield "top-p", decode(model, SHORT, sampler=make_sampler(0.7, top_p=0.95))
        yield "batch 8", decode_batch(model, 8)
        dense = {name for layer in model.layers for name, part in layer.named_modules() if _is_projection(part)}
        linear_to_lora_layers(model, len(model.layers), {"rank": 16, "scale": 2.0, "dropout": 0.0, "keys": dense})
        mx.eval(model.eval().parameters())
        yield "LoRA", decode(model, SHORT)


def _median_ms(timer: Callable[[Any, int], float], model: Any, length: int) -> float:
    seconds = [timer(model, length) for _ in range(_WARM_UP_RUNS + _TIMED_RUNS)]
    return 1000 * median(seconds[_WARM_UP_RUNS:])


def _wait_for_gpu() -> None:
    """mlx-lm leaves the step after the last token running, on a stream of its own."""
    mx.synchronize(generation_stream)
    mx.synchronize()


def _kernels_compiled() -> int:
    return int(backend_cuda.stats()["cache"].get("compiles", 0))


def _is_projection(module: Any) -> bool:
    return type(module).__name__ in ("Linear", "QuantizedLinear")


def rate(steps: Iterator[Any]) -> float:
    """Return steps per second, after enough of them for the step to compile."""
    list(islice(steps, _WARM_UP_STEPS))
    began = time.perf_counter()
    return len(list(islice(steps, _TIMED_STEPS))) / (time.perf_counter() - began)


def line(label: str, value: float) -> str:
    """Return a figure as the commands print it."""
    decimals = 2 if isinstance(value, float) and value < 100 else 0
    return f"  {label:30}{value:10,.{decimals}f}"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"{name}, with {backend_cuda.__path__[0]} on {backend_cuda.stats()['backend'] or 'stock MLX'}")
        for figure in measure(models.build(name), full=False):
            print(line(*figure), flush=True)
