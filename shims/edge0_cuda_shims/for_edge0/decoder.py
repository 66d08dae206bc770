"""Run an engine's own ``_forward``, prerouter heads included, as one compiled step."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.step.compiled import Steps
from backend_cuda.step.guard import Guard
from edge0_cuda_shims.for_edge0.state import ATTRIBUTES, Packed, State, put

ATTRIBUTE = "_edge0_cuda_decoder"
_IRRELEVANT = ("cache", "pos", "_last_logits", "_prefill_active", "_tok", "_chat_tpl", "shards", "model_config")
_BUILT_ONCE = ("_stacked", "_stacked_key", "_EYE_CACHE")
_VARIABLES = ("LING_HIDDEN_CLIP", "QWEN_HIDDEN_CLIP")


class _Everything(set[Any]):
    def __contains__(self, key: object) -> bool:
        return True


class _RepeatableSteps(Steps):
    """Compiled steps round differently, so a warm-up that only the first run had could change its tokens.

    Instead every run opens op by op, and if that changed no Python state, each later step is compiled at first sight.
    """

    def open(self, function: Callable[..., Any], roots: Sequence[Any], args: Sequence[Any]) -> Any:
        self.check(roots)
        guard = self._guard or Guard(roots, self._ignore)
        result = function(*args)
        if guard.holds(roots):
            self._guard, self._pure = guard, _Everything()
        return result


class Decoder:
    """Holds the prerouter's state from the first step of a run until :meth:`hand_back`."""

    def __init__(self, engine: Any, forward: Callable[..., mx.array]) -> None:
        self._engine, self._forward = engine, forward
        self._steps = _RepeatableSteps((*ATTRIBUTES, *_IRRELEVANT, *_BUILT_ONCE, ATTRIBUTE))
        self._held: list[Packed] = []

    def __call__(self, token: int) -> mx.array:
        """Start the step and return its logits, so that the sampler is queued while the device works."""
        if not self._held:
            self._state = State(self._engine)
            self._held, self._opening = self._state.take(self._state.carried), self._state.unsettled_steps
        args = mx.array([token]), self._engine.cache, self._held[0], list(map(os.environ.get, _VARIABLES))
        if self._opening:
            self._opening -= 1
            logits, self._held = self._steps.open(self._pure, [self._engine], args)
        else:
            logits, self._held = self._steps.call(self._pure, [self._engine], args, {})
        mx.async_eval(logits, [stacks for _, stacks in self._held])
        return logits

    def hand_back(self) -> None:
        """Put the state where Edge0's other code looks for it."""
        held, self._held = self._held, []
        if held:
            for places, packed in zip((self._state.carried, self._state.features), held, strict=False):
                put(places, packed)

    def _pure(self, ids: mx.array, cache: list[Any], carried: Packed, _settings: Any) -> tuple[mx.array, list[Packed]]:
        """The model reads the settings from the environment. They are an argument so that a change traces again."""
        engine, state = self._engine, self._state
        own, engine.cache = engine.cache, cache
        try:
            put(state.carried, carried)
            logits = self._forward(engine, ids)
        finally:
            engine.cache, after = own, state.take(state.carried, state.features)
        return logits, after
