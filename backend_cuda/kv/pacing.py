"""Pace a prompt that runs op by op, and let go of what its recurrent states would keep alive."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import pacing


def paced(tokens: int, caches: Sequence[Any]) -> AbstractContextManager[None]:
    """Submit a model's work as it is built, with the new states of its caches, if the prompt is long."""
    return pacing.paced(tokens, _NewStates(caches) if pacing.is_paced(tokens) else tuple)


class _NewStates:
    """A convolution's state is a slice of the layer's whole input, which it keeps alive until it is copied."""

    def __init__(self, caches: Sequence[Any]) -> None:
        lists = (getattr(cache, "cache", None) for cache in caches)
        self._lists = [(states, list(states)) for states in lists if type(states) is list]

    def __call__(self) -> Iterator[mx.array]:
        """Replace each state that is new since the last call by a copy, and yield that."""
        for states, seen in self._lists:
            for i, (state, known) in enumerate(zip(states, seen, strict=False)):
                if state is not known and isinstance(state, mx.array):
                    states[i] = seen[i] = mx.contiguous(state)
                    yield states[i]
