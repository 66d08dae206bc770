"""Samplers whose settings are run-time data.

``mx.compile`` writes each Python number into its kernels, so every new temperature or top-p would be a compile.
"""

import math
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS
from backend_cuda.runtime import backend, device
from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.replacement import Replacement
from backend_cuda.runtime.tracing import transforming

Function = Callable[..., Any]
_THREADS = 1024
_LARGEST = 2**31 - 1


def without_baked_settings(fun: Function, compile: Function) -> Function:
    """Return what stands for ``compile(fun)``, where ``fun`` belongs to a package's samplers.

    Most are a few ops, and simply run uncompiled. All do so in a trace, where the guard must see their random draws.
    """
    make, compiled = _REWRITTEN.get(fun.__name__.lstrip("_")), compile(fun)
    ours = (make and make(fun, compile)) or fun

    @wraps(fun)
    def sample(*args: Any, **kwargs: Any) -> Any:
        if not backend.active:
            return compiled(*args, **kwargs)
        if transforming():
            return fun(*args, **kwargs)
        return ours(*signature(fun).bind(*args, **kwargs).args) if kwargs else ours(*args)

    return Replacement(sample, compiled)


def keep_likeliest(logprobs: mx.array, count: int = 0, share: float = 0.0) -> mx.array | None:
    """Apply top-k, or top-p if ``count`` is 0, along the last axis. Return ``None`` where the kernel cannot."""
    gpu = device.target()
    if not (gpu and _is_float(logprobs) and logprobs.ndim and 0 < logprobs.size <= _LARGEST):
        return None
    width = logprobs.shape[-1]
    return kernel("keep_likeliest", gpu, X=logprobs.dtype, THREADS=_THREADS)(
        [logprobs],
        [logprobs.shape],
        [logprobs.dtype],
        [width, count, share],
        blocks=(logprobs.size // width,),
        threads=_THREADS,
    )[0]


def _is_float(x: Any) -> bool:
    return type(x) is mx.array and x.dtype in FLOATS


def _top_k(fun: Function, _compile: Function) -> Function:
    def top_k(logprobs: mx.array, count: Any) -> Any:
        is_valid = type(count) is int and logprobs.ndim and 0 < count < logprobs.shape[-1]
        kept = keep_likeliest(logprobs, count=count) if is_valid else None
        return fun(logprobs, count) if kept is None else kept

    return top_k


def _top_p(fun: Function, _compile: Function) -> Function | None:
    if "argsort" in fun.__code__.co_names:  # This form sums in the values' own precision, and splits ties.
        return None

    def top_p(logprobs: mx.array, share: Any) -> Any:
        kept = keep_likeliest(logprobs, share=share) if type(share) is float and 0 < share < 1 else None
        return fun(logprobs, share) if kept is None else kept

    return top_p


def _min_p(fun: Function, compile: Function) -> Function:
    keep = compile(lambda x, margin: mx.where(x < x.max(-1, keepdims=True) + margin, -math.inf, x))

    def min_p(logprobs: mx.array, share: Any, at_least: Any = 1) -> Any:
        if not (_is_float(logprobs) and type(share) is float and 0 < share <= 1 and repr(at_least) == "1"):
            return fun(logprobs, share, at_least)
        return keep(logprobs, mx.array(math.log(share), logprobs.dtype))

    return min_p


def _scaled_draw(fun: Function, compile: Function) -> Function:
    """The noise is a dozen ops, so it stays compiled."""
    draw = compile(lambda logits, scale: mx.random.categorical(logits * scale))

    def categorical_sampling(logits: mx.array, temperature: Any) -> Any:
        if not (_is_float(logits) and isinstance(temperature, int | float)):
            return fun(logits, temperature)
        return draw(logits, mx.array(1 / temperature, logits.dtype))

    return categorical_sampling


def _whisper_draw(fun: Function, compile: Function) -> Function:
    """mlx-whisper compiles without the random state, so a trace keeps one key. Each temperature still has its own."""
    draw = compile(lambda logits, temperature, _which_trace: fun(logits, temperature))

    def categorical(logits: mx.array, temperature: Any) -> Any:
        if not (_is_float(logits) and isinstance(temperature, int | float)):
            return draw(logits, temperature, None)
        return draw(logits, mx.array(temperature, logits.dtype), temperature)

    return categorical


_REWRITTEN: dict[str, Callable[[Function, Function], Function | None]] = {
    "apply_top_k": _top_k,
    "apply_top_p": _top_p,
    "apply_min_p": _min_p,
    "categorical_sampling": _scaled_draw,
    "categorical": _whisper_draw,
}
"""By name, the functions that have a quicker form."""
