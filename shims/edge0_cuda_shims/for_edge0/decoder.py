"""Run an engine's own ``_forward``, prerouter heads included, as compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.engine import nesting
from backend_cuda.engine.dispatch import call_step
from backend_cuda.engine.history import WARMING_UP
from backend_cuda.engine.step_call import CallKind
from backend_cuda.engine.steps import Steps
from backend_cuda.runtime.counters import count
from edge0_cuda_shims.for_edge0 import prefill
from edge0_cuda_shims.for_edge0.state import ATTRIBUTES, Packed, State, put

ATTRIBUTE = "_edge0_cuda_decoder"
_STEP = CallKind(recurs=True)


class Decoder:
    """Holds the prerouter's state from the first step of a run until :meth:`hand_back`."""

    def __init__(self, engine: Any, forward: Callable[..., mx.array]) -> None:
        self._engine, self._forward = engine, forward
        self._steps = Steps(ignore=(*ATTRIBUTES, "cache"))
        self._prompts = Steps(ignore=ATTRIBUTES)
        self._held: list[Packed] = []

    def __call__(self, token: int) -> mx.array:
        """Start the step and return its logits, so that the sampler is queued while the device works."""
        if not self._held:
            self._state = State(self._engine)
            self._held, self._opening = self._state.take(self._state.carried), self._state.unsettled_steps
        args = mx.array([token]), self._engine.cache, self._held[0]
        if self._opening:
            self._opening -= 1
            count("step", WARMING_UP)
            with nesting.entered(is_inside=True):
                logits, self._held = self._pure(*args)
        else:
            logits, self._held = call_step(self._steps, self._pure, (self._engine, self._forward), args, {}, _STEP)
        mx.async_eval(logits, [stacks for _, stacks in self._held])
        return logits

    def prefill(self, ids: Sequence[int], intra_stage: bool) -> mx.array:
        """Return the last token's logits, computed."""
        self.hand_back()
        if len(ids) == 1:
            count("prompt", "declined: one token, which Edge0's prerouter takes for a step")
        with nesting.entered(is_inside=True), prefill.compiled_into(self._prompts if len(ids) > 1 else None):
            logits = self._forward(self._engine, ids, intra_stage)
        mx.eval(logits)
        return logits

    def hand_back(self) -> None:
        """Put the state where Edge0's other code looks for it."""
        held, self._held = self._held, []
        if held:
            for places, packed in zip((self._state.carried, self._state.features), held, strict=False):
                put(places, packed)

    def _pure(self, ids: mx.array, cache: list[Any], carried: Packed) -> tuple[mx.array, list[Packed]]:
        engine, state = self._engine, self._state
        own, engine.cache = engine.cache, cache
        try:
            put(state.carried, carried)
            logits = self._forward(engine, ids)
        finally:
            engine.cache, after = own, state.take(state.carried, state.features)
        return logits, after
