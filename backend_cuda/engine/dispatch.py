"""Where calls enter the engine: sort them into decode steps and prompts, and count those that run op by op."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import collectives
from backend_cuda.compiler.ir.graph import MAX_TOKENS, Unsupported
from backend_cuda.engine.call import Call, CallKind, Function, Step
from backend_cuda.engine.prompt_call import Prompt
from backend_cuda.engine.steps import Otherwise, Steps
from backend_cuda.kv import layers, pacing
from backend_cuda.runtime import backend
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.tracing import transforming

MAX_ROWS = 64
"""Sequences times tokens, in one decode step."""

_ATTRIBUTE = "_edge0_steps"


class _Inside(threading.local):
    call = False


_inside = _Inside()


def _serve(steps: Steps, make: Callable[[], Call], roots: Sequence[Any], otherwise: Otherwise) -> Any:
    """Models that the call runs in turn are part of it."""
    before, _inside.call = _inside.call, True
    try:
        with collectives.in_order():
            try:
                call = make()
            except Unsupported as reason:
                why = f"declined: {reason}"
            else:
                return steps.serve(call, roots, otherwise)
            return otherwise(why)
    finally:
        _inside.call = before


def call_step(
    steps: Steps,
    function: Function,
    roots: Sequence[Any],
    args: Any,
    kwargs: Any,
    kind: CallKind,
    otherwise: Otherwise | None = None,
) -> Any:
    """Return ``function(*args, **kwargs)``. It reads only what ``roots`` lead to, and the first of them owns it."""

    def op_by_op(why: str) -> Any:
        count(Step.section, why)
        return function(*args, **kwargs)

    return _serve(steps, partial(Step, function, args, kwargs, kind), roots, otherwise or op_by_op)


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
    return _serve(steps, partial(Prompt, function, args, kwargs, tokens, per_token), roots, otherwise)


def _prompt_op_by_op(call: Callable[[], Any], tokens: int, cache: Any, why: str) -> Any:
    count(Prompt.section, why)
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
        if backend.active is None or _inside.call:
            return self.__wrapped__(*args, **kwargs)
        return call_step(self.steps, self.__wrapped__, self._roots, args, kwargs, CallKind())


def steps_of(model: Any) -> Steps:
    """Return the programs of a model whose class is hooked. They live in the model, so they die with it."""
    steps = vars(model).get(_ATTRIBUTE)
    if steps is None or steps.owner() is not model:
        steps = vars(model)[_ATTRIBUTE] = Steps()
        steps.owner = weakref.ref(model, steps.forget)
    return steps


def call_model(call: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return ``call(model, *args, **kwargs)``, through a program if there can be one."""
    if _inside.call or backend.active is None:
        return call(model, *args, **kwargs)
    tokens: Any = args[0] if args else kwargs.get("inputs")
    cache = kwargs.get("cache", next((each for each in args if type(each) is list), None))
    if cache is None:
        return _uncompiled(call, model, args, kwargs, 0, None, "a call with no cache")
    if not isinstance(tokens, mx.array) or tokens.ndim != 2:
        return _uncompiled(call, model, args, kwargs, 0, cache, "tokens that are not a matrix")
    sequences, length = tokens.shape
    is_listed = type(cache) is list
    if length == 1:
        is_step = not (sequences == 1 and is_listed and layers.is_empty(cache))
    else:
        is_step = 1 < length <= MAX_TOKENS and is_listed and layers.take_several(cache)
    if is_step and tokens.size > MAX_ROWS:
        why = f"more than {MAX_ROWS} tokens at once"
        return _uncompiled(call, model, args, kwargs, tokens.size, cache, why, Step.section)
    if not is_step and sequences != 1:
        return _uncompiled(call, model, args, kwargs, tokens.size, cache, "a prompt of several sequences")
    if args and tokens.dtype == mx.uint32 and not transforming():
        args = (tokens.view(mx.int32), *args[1:])  # Sampled tokens and a prompt's then share a program.
    steps, function, roots = steps_of(model), call.__get__(model), (model, call)

    def as_prompt(_why: str = "") -> Any:
        return call_prompt(steps, function, roots, args, kwargs, length, cache)

    if not is_step:
        steps.restart(cache)
        return as_prompt()
    is_plain = len([each for each in (*args, *kwargs.values()) if each is not None]) == 2
    kind = CallKind(length, independent=True, recurs=length == 1 and is_plain)
    could_be_prompt = length > 1 and sequences == 1
    return call_step(steps, function, roots, args, kwargs, kind, as_prompt if could_be_prompt else None)


def _uncompiled(
    call: Function,
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tokens: int,
    cache: Any,
    why: str,
    section: str = Prompt.section,
) -> Any:
    count(section, f"declined: {why}")
    if steps := vars(model).get(_ATTRIBUTE):
        steps.check(model)  # Programs of a model that has changed would keep its old weights.
        steps.restart(cache)
    with pacing.paced(tokens, cache if type(cache) is list else ()), collectives.in_order():
        return call(model, *args, **kwargs)
