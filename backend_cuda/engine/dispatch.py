"""Where calls enter the engine: serve them as decode steps or prompts, and count those that run op by op."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from backend_cuda.compiler import collectives
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine import nesting
from backend_cuda.engine.call import Call, Function
from backend_cuda.engine.prompt_call import Prompt
from backend_cuda.engine.step_call import CallKind, Step
from backend_cuda.engine.steps import Otherwise, Steps
from backend_cuda.kv import pacing
from backend_cuda.runtime import backend


def serve(
    steps: Steps, make: Callable[[], Call], roots: Sequence[Any], otherwise: Otherwise, split: Otherwise | None = None
) -> Any:
    """Modules that the call runs in turn are part of it. See ``Steps.serve``."""
    with nesting.entered(is_inside=True), collectives.in_order():
        try:
            call = make()
        except Unsupported as reason:
            why = f"declined: {reason}"
        else:
            return steps.serve(call, roots, otherwise, split)
        return otherwise(why)


def call_step(steps: Steps, function: Function, roots: Sequence[Any], args: Any, kwargs: Any, kind: CallKind) -> Any:
    """Return ``function(*args, **kwargs)``. It reads only what ``roots`` lead to, and the first of them owns it."""

    def op_by_op(why: str) -> Any:
        nesting.count(Step.section, why)
        return function(*args, **kwargs)

    return serve(steps, partial(Step, function, args, kwargs, kind), roots, op_by_op)


def call_prompt(
    steps: Steps,
    function: Function,
    roots: Sequence[Any],
    args: Any,
    kwargs: Any,
    tokens: int,
    cache: Any,
    per_token: int | None = None,
) -> Any:
    """The same for a call that adds any number of ``tokens`` to the ``cache`` of one sequence. See ``Prompt``."""
    otherwise = partial(_prompt_op_by_op, partial(function, *args, **kwargs), tokens, cache)
    return serve(steps, partial(Prompt, function, args, kwargs, tokens, per_token), roots, otherwise)


def _prompt_op_by_op(call: Callable[[], Any], tokens: int, cache: Any, why: str) -> Any:
    nesting.count(Prompt.section, why)
    with pacing.paced(tokens, cache if type(cache) is list else ()):
        return call()


class CompiledStep:
    """What ``backend_cuda.compile_step`` returns. Its other attributes are the function's."""

    def __init__(self, function: Function, watch: Sequence[Any] | None, ignore: Collection[str]) -> None:
        self.__wrapped__, self.steps = function, Steps(ignore)
        self._roots = (function, *(watch or ()))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if backend.active is None or nesting.state.is_inside:
            return self.__wrapped__(*args, **kwargs)
        return call_step(self.steps, self.__wrapped__, self._roots, args, kwargs, CallKind())
