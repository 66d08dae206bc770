"""Keep the GPU busy while Python is still building a long prompt's graph, and never far behind it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import mlx.core as mx

from backend_cuda.runtime import device
from backend_cuda.runtime.mlx_jit import background

SHORTEST_PROMPT = 64
_PRODUCTS = 12  # At least, between one submission and the next: about a layer.
_ROWS = 4096  # Of all those products together, so that a submission is worth its cost.
_LONGEST_DEFERRED = 512
"""A submission waits for its kernels to compile. A prompt of up to this many tokens needs little memory, so it is not
submitted while they do, and Python goes on to find the other kernels that it will need."""

_crowding: WeakSet[Any] = WeakSet()


class _Pace(threading.local):
    submitted: list[mx.array] | None = None
    products = period = tokens = 0
    also_ready: Callable[[], Iterable[mx.array]] = tuple


_pace = _Pace()


def is_paced(tokens: int) -> bool:
    return tokens >= SHORTEST_PROMPT and device.target() is not None


@contextmanager
def paced(tokens: int, also_ready: Callable[[], Iterable[mx.array]]) -> Iterator[None]:
    """Submit a model's work as it is built, if the prompt is long. Elsewhere, ops stay lazy.

    ``also_ready`` gives further arrays for each submission.
    """
    before = _pace.submitted, _pace.also_ready
    _pace.submitted, _pace.also_ready = [] if is_paced(tokens) else None, also_ready
    _pace.products, _pace.period, _pace.tokens = 0, max(_PRODUCTS, _ROWS // max(tokens, 1)), tokens
    try:
        yield
    finally:
        _pace.submitted, _pace.also_ready = before


def crowd(owner: object) -> None:
    """Note that ``owner`` fills the GPU's memory. While it lives, each product is submitted alone."""
    _crowding.add(owner)


def reached(x: mx.array) -> None:
    """Note that a product outside any transformation is about to read ``x``."""
    if (submitted := _pace.submitted) is None:
        return
    _pace.products += 1
    if _crowding or (_pace.products % _pace.period == 1 and not _is_deferred()):
        mx.async_eval(x, *_pace.also_ready())
        submitted.append(x)
        if len(submitted) > (1 if _crowding else 2):  # Queued work keeps its buffers.
            mx.eval(submitted.pop(0))


def _is_deferred() -> bool:
    return _pace.tokens <= _LONGEST_DEFERRED and background.compiler.is_busy()
