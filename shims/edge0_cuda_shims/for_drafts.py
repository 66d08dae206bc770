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
from functools import partial, wraps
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


class _Recorded:
    """A model that notes what its sliding windows are about to lose."""

    def __init__(self, model: Any, history: History, depth: int) -> None:
        self._model, self._history, self._depth = model, history, depth
        self._windows: list[tuple[int, Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, tokens: Any, cache: list[Any]) -> Any:
        if self._windows is None:  # Only `offset` can be read without ending a run of compiled steps.
            kind = sys.modules["mlx_lm.models.cache"].RotatingKVCache
            found = ((each.max_size, each) for each in _leaves(cache) if isinstance(each, kind))
            self._windows = sorted(found, key=lambda pair: pair[0])
        # Several tokens are appended in order, with all the rows that the first of them needs.
        for size, window in self._windows if tokens.size == 1 else ():
            if window.offset < size:
                break
            self._history.setdefault(id(window), deque(maxlen=self._depth)).append(_State.of(window))
        return self._model(tokens, cache=cache)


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


def _offset(cache: list[Any]) -> int | None:
    return next((each.offset for each in _leaves(cache) if type(getattr(each, "offset", None)) is int), None)


def _catch_up(model: Any, cache: list[Any], start: int | None, tokens: list[int]) -> None:
    """Add those of ``tokens`` that the caches, which began at ``start``, have not seen."""
    import mlx.core as mx

    if start is not None and (missing := tokens[(_offset(cache) or 0) - start :]):
        model(mx.array([missing], mx.uint32), cache=cache)
    mx.eval([each.state for each in cache if not each.empty()])  # Another thread could not evaluate them.


def _speculative_generate_step(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def speculative_generate_step(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        given, history, tokens = dict(bound.arguments), History(), list[int]()
        models = {name: given[name] for name in ("model", "draft_model")}
        recorded = {name: _Recorded(each, history, given["num_draft_tokens"]) for name, each in models.items()}
        steps, endings = original(**given | recorded), []
        if (caches := given["prompt_cache"]) is not None:
            layers = len(given["model"].layers)
            pairs = zip(models.values(), (caches[:layers], caches[layers:]), strict=True)
            endings = [partial(_catch_up, model, cache, _offset(cache)) for model, cache in pairs]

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
        for catch_up in () if exiting() else endings:
            catch_up(given["prompt"].tolist() + tokens)

    return speculative_generate_step


PATCHES = [
    Patch("mlx_lm.generate", "speculative_generate_step", _speculative_generate_step),
    Patch("mlx_lm.models.cache", "RotatingKVCache.is_trimmable", _is_trimmable),
    Patch("mlx_lm.models.cache", "RotatingKVCache.trim", _trim),
]
