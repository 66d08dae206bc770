"""Run the layers of an engine's prefill as a compiled prompt.

The callbacks that Edge0 passes only load and drop experts, which our expert layers do by themselves.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.engine.dispatch import call_prompt
from backend_cuda.engine.steps import Steps
from edge0_cuda_shims.for_edge0.state import Attribute

Function = Callable[..., Any]


class _Prefilling(threading.local):
    steps: Steps | None = None


_prefilling = _Prefilling()


@contextmanager
def compiled_into(steps: Steps | None) -> Iterator[None]:
    _prefilling.steps = steps
    try:
        yield
    finally:
        _prefilling.steps = None


def call_layers(original: Function, model: Any, inputs: mx.array, options: dict[str, Any]) -> mx.array:
    """Return ``original(model, inputs, **options)``: each token's last hidden state."""
    steps, _prefilling.steps = _prefilling.steps, None
    if steps is None:
        return original(model, inputs, **options)
    kept = {name: options[name] for name in ("cache", "prerouter_cache") if name in options}
    pure, roots = partial(_pure, original, model), (model, original)
    hidden, features = call_prompt(steps, pure, roots, (inputs,), kept, inputs.shape[1], kept["cache"], per_token=1)
    for (holder, name), value in zip(_features(model), features, strict=True):
        setattr(holder, name, value)
    return hidden


def _pure(original: Function, model: Any, inputs: mx.array, **options: Any) -> tuple[mx.array, list[Any]]:
    try:
        return original(model, inputs, **options), [getattr(*each) for each in _features(model)]
    finally:
        for holder, name in _features(model):
            setattr(holder, name, None)


def _features(model: Any) -> list[Attribute]:
    """Return what the 8B tier's layers keep of a prompt, for the prerouter's first prediction."""
    places = [each for layer in model.layers for each in ((layer, "m_in_cache"), (layer.mlp, "last_topk"))]
    return [each for each in places if hasattr(*each)]
