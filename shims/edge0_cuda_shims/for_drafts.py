"""Have mlx-lm's speculative decoding leave its caches as plain decoding would.

It drops rejected tokens with ``trim_prompt_cache``, which does nothing once a sliding window is full, so they stay in
the context. It also ends with the last token or two missing from the caches, which the server then files as complete.
"""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from copy import copy
from functools import wraps
from typing import Any, NamedTuple

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


class _State(NamedTuple):
    offset: int
    end: int
    """The row after the newest."""
    keys: Any
    values: Any

    @classmethod
    def of(cls, window: Any) -> "_State":
        return cls(window.offset, window._idx, copy(window.keys), copy(window.values))  # Steps write in place.


History = dict[int, deque[_State]]
"""By a window's id: its states before each single token that pushed a row out, since the last trim."""


class _Running(threading.local):
    history: History | None = None


_running = _Running()


def _leaves(caches: Iterable[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from _leaves(cache.caches) if hasattr(cache, "caches") else [cache]


def _offset(cache: list[Any]) -> int | None:
    return next((each.offset for each in _leaves(cache) if type(getattr(each, "offset", None)) is int), None)


class _Recorded:
    """A model that notes what its sliding windows are about to lose."""

    def __init__(self, model: Any, cache: list[Any], history: History, depth: int) -> None:
        self._model, self._cache, self._start = model, cache, _offset(cache)
        self._history, self._depth = history, depth
        self._windows: list[tuple[int, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, tokens: Any, cache: list[Any]) -> Any:
        if self._windows is None:  # Only `offset` can be read without ending a run of compiled steps.
            kind = sys.modules["mlx_lm.models.cache"].RotatingKVCache
            found = ((each.max_size, each) for each in _leaves(cache) if isinstance(each, kind))
            self._windows = sorted(found, key=lambda pair: pair[0])
            self._cache = cache  # mlx-lm's own list, in which it may replace caches by quantized ones.
        # Several tokens are appended in order, with all the rows that the first of them needs.
        for size, window in self._windows if tokens.size == 1 else ():
            if window.offset < size:
                break
            self._history.setdefault(id(window), deque(maxlen=self._depth)).append(_State.of(window))
        return self._model(tokens, cache=cache)

    def caught_up(self, tokens: list[int]) -> list[Any]:
        """Return the caches, after adding those of ``tokens`` that they have not seen."""
        import mlx.core as mx

        if self._start is not None and (missing := tokens[(_offset(self._cache) or 0) - self._start :]):
            self._model(mx.array([missing], mx.uint32), cache=self._cache)
        mx.eval([each.state for each in self._cache])  # Another thread could not evaluate them.
        return self._cache


def _is_trimmable(original: Function) -> Function:
    @wraps(original)
    def is_trimmable(self: Any) -> bool:
        return _running.history is not None or original(self)

    return is_trimmable


def _trim(original: Function) -> Function:
    @wraps(original)
    def trim(self: Any, n: int) -> int:
        earlier = _running.history and _running.history.pop(id(self), None)
        if _running.history is None or n <= 0 or self.offset < self.max_size:
            return original(self, n)
        self.offset, state = self.offset - n, _State.of(self)
        state = next((each for each in earlier or () if each.offset >= self.offset), state)
        surplus = state.offset - self.offset
        rows = slice(state.end - surplus if surplus else None)
        self.keys, self.values, self._idx = state.keys[..., rows, :], state.values[..., rows, :], state.end - surplus
        return n

    return trim


def _speculative_generate_step(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def speculative_generate_step(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given, history, tokens = dict(bound.arguments), History(), list[int]()
        caches, layers, depth = given["prompt_cache"] or [], len(given["model"].layers), given["num_draft_tokens"]
        target = _Recorded(given["model"], caches[:layers], history, depth)
        draft = _Recorded(given["draft_model"], caches[layers:], history, depth)
        steps = original(**given | {"model": target, "draft_model": draft})

        def resume(action: Function, running: _Running = _running) -> Any:  # It may outlive this module's globals.
            before, running.history = running.history, history
            try:
                return action(steps)
            finally:
                running.history = before

        exiting = sys.is_finalizing
        try:
            while (step := resume(lambda steps: next(steps, None))) is not None:
                tokens.append(step[0])
                yield step
        except GeneratorExit:
            pass
        finally:
            resume(lambda steps: steps.close())
        if caches and not exiting():
            tokens = given["prompt"].tolist() + tokens
            caches[:] = target.caught_up(tokens) + draft.caught_up(tokens)

    return speculative_generate_step


PATCHES = [
    Patch("mlx_lm.generate", "speculative_generate_step", _speculative_generate_step),
    Patch("mlx_lm.models.cache", "RotatingKVCache.is_trimmable", _is_trimmable),
    Patch("mlx_lm.models.cache", "RotatingKVCache.trim", _trim),
]
