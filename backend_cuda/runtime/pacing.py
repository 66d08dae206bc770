"""Keep the GPU busy while Python is still building a long prompt's graph, and never far behind it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import mlx.core as mx

from backend_cuda.runtime import device

SHORTEST_PROMPT = 64
_PRODUCTS = 12  # At least, between one submission and the next: about a layer.
_ROWS = 4096  # Of all those products together, so that a submission is worth its cost.

_crowding: WeakSet[Any] = WeakSet()


class _Pace(threading.local):
    submitted: list[mx.array] | None = None
    products = period = 0
    states: list[tuple[list[Any], list[Any]]]


_pace = _Pace()


@contextmanager
def paced(tokens: int, caches: Any) -> Iterator[None]:
    """Submit a model's work as it is built, if the prompt is long. Elsewhere, ops stay lazy."""
    before, _pace.products, _pace.period = _pace.submitted, 0, max(_PRODUCTS, _ROWS // max(tokens, 1))
    _pace.submitted = [] if tokens >= SHORTEST_PROMPT and device.target() else None
    lists = (getattr(cache, "cache", None) for cache in caches) if _pace.submitted is not None else ()
    _pace.states = [(states, list(states)) for states in lists if type(states) is list]
    try:
        yield
    finally:
        _pace.submitted, _pace.states = before, []


def crowd(owner: object) -> None:
    """Note that ``owner`` fills the GPU's memory. While it lives, each product is submitted alone."""
    _crowding.add(owner)


def reached(x: mx.array) -> None:
    """Note that a product outside any transformation is about to read ``x``."""
    if (submitted := _pace.submitted) is None:
        return
    _pace.products += 1
    if _crowding or _pace.products % _pace.period == 1:
        mx.async_eval(x, *_new_states())
        submitted.append(x)
        if len(submitted) > (1 if _crowding else 2):  # Queued work keeps its buffers.
            mx.eval(submitted.pop(0))


def _new_states() -> Iterator[mx.array]:
    """A convolution's state is a slice of the layer's whole input, which it keeps alive until it is copied."""
    for states, seen in _pace.states:
        for i, (state, known) in enumerate(zip(states, seen, strict=False)):
            if state is not known and isinstance(state, mx.array):
                states[i] = seen[i] = mx.contiguous(state)
                yield states[i]
