"""Sort the calls of any ``nn.Module`` into decode steps and prompts, by the shapes of their arguments."""

import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import collectives
from backend_cuda.compiler.ir.graph import MAX_TOKENS, Unsupported
from backend_cuda.engine import nesting
from backend_cuda.engine.call import Call, Function, target
from backend_cuda.engine.dispatch import serve
from backend_cuda.engine.prompt_call import Prompt
from backend_cuda.engine.step_call import CallKind, Step
from backend_cuda.engine.steps import Steps
from backend_cuda.engine.trees import Arguments
from backend_cuda.kv import adapters, layers, pacing, roles
from backend_cuda.runtime import backend

MAX_ROWS = 64
"""Sequences times tokens, in one decode step."""
MIN_LAYERS = 6
"""A module with fewer layers that have weights is not compiled. A transformer's block has at least this many, and
replaying a program costs the host about as much as their ops would."""

_ATTRIBUTE, _IS_LARGE = "_edge0_steps", "_edge0_is_large"


def steps_of(module: Any) -> Steps:
    """Return a module's programs. They live in the module, so they die with it."""
    steps = vars(module).get(_ATTRIBUTE)
    if steps is None or steps.owner() is not module:
        steps = vars(module)[_ATTRIBUTE] = Steps()
        steps.owner = weakref.ref(module, steps.forget)
    return steps


def _is_large(module: Any) -> bool:
    own = vars(module)
    if _IS_LARGE not in own:
        own[_IS_LARGE] = _count_layers(module, set()) >= MIN_LAYERS
    return bool(own[_IS_LARGE])


def _count_layers(value: Any, seen: set[int]) -> int:
    """``Module.modules()`` would not end for a module that refers to its parent."""
    if not isinstance(value, dict | list | tuple) or id(value) in seen:
        return 0
    seen.add(id(value))
    items = list(dict.values(value) if isinstance(value, dict) else value)
    return (mx.array in map(type, items)) + sum(_count_layers(each, seen) for each in items)


def call_module(call: Function, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return ``call(module, *args, **kwargs)``, through a program if there can be one."""
    state = nesting.state
    if (state.is_inside and not state.gives_up) or backend.active is None or not _is_large(module):
        return call(module, *args, **kwargs)
    if state.is_inside:
        gives_up, state.gives_up = state.gives_up, None
        if not (gives_up and gives_up()):
            return call(module, *args, **kwargs)
    return _ModuleCall(call, module, args, kwargs).result()


class _ModuleCall:
    def __init__(self, call: Function, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call, self._module, self._args, self._kwargs = call, module, args, kwargs
        self._steps = steps_of(module)
        values = (*args, *kwargs.values())
        self._arrays = [each for each in values if type(each) is mx.array]
        self._caches = _caches_among(values)
        self._sequences, self._tokens = _extent(self._arrays[0]) if self._arrays else (0, 0)
        self._section = Step.section if self._is_step() else Prompt.section

    def _is_step(self) -> bool:
        if not self._caches:
            # A prompt's program takes any batch, where a step's has one size. So only a state makes a batch a step.
            has_state = any(type(each) in (list, tuple) for each in (*self._args, *self._kwargs.values()))
            return self._tokens == 1 and (self._sequences == 1 or has_state)
        if self._tokens == 1:
            return not (self._sequences == 1 and layers.is_empty(self._caches))
        return 1 < self._tokens <= MAX_TOKENS and layers.take_several(self._caches)

    def result(self) -> Any:
        if nesting.state.needs_caches and not self._caches:
            with nesting.entered(is_inside=True):
                return self._call(self._module, *self._args, **self._kwargs)
        try:
            target()
            self._check_parts()
        except Unsupported as reason:
            self._steps.drop_stale()  # Programs of a model that has changed would keep its old weights.
            self._steps.restart(self._caches)
            return self._op_by_op(f"declined: {reason}")
        if nesting.state.whole:
            nesting.state.whole.parts.add(self._steps)
        if self._section == Prompt.section:
            self._steps.restart(self._caches)
            return self._as_prompt()
        if why := self._steps.reasons_to_split(self._caches).get(self._kind()):
            return self._in_parts(why)  # Reading the caches to find that out again would end its parts' sessions.
        could_be_prompt = self._tokens > 1 and self._sequences == 1
        return self._serve(self._step, self._as_prompt if could_be_prompt else self._in_parts)

    def _check_parts(self) -> None:
        """Raise ``Unsupported`` if no part could be compiled either."""
        if self._section == Step.section and self._sequences * self._tokens > MAX_ROWS:
            raise Unsupported(f"more than {MAX_ROWS} tokens at once")
        if self._section == Prompt.section and self._caches and self._sequences > 1:
            raise Unsupported("a prompt of several sequences")
        if self._section == Prompt.section and self._has_growing_contexts():
            raise Unsupported("a prompt on a cache of plain arrays that is not empty")

    def _has_growing_contexts(self) -> bool:
        """Their length would be part of a prompt's program, so each turn of a chat would be traced in vain."""
        counts = [len(each.growing) for each in self._steps.roles.values() if each.growing]
        return bool(counts) and len(Arguments(self._args, self._kwargs).arrays) - len(self._arrays) >= min(counts)

    def _kind(self) -> tuple[Any, ...]:
        return self._call, self._sequences, self._tokens, len(self._arrays), *self._kwargs

    def _serve(self, make: Any, otherwise: Any) -> Any:
        split = None if collectives.in_use else self._split
        return serve(self._steps, make, (self._module, self._call), otherwise, split)

    def _as_prompt(self, _why: str = "") -> Any:
        self._section = Prompt.section
        return self._serve(self._prompt, self._in_parts)

    def _operands(self) -> tuple[Function, tuple[Any, ...], dict[str, Any]]:
        args = self._args
        if self._caches and args and args[0] is self._arrays[0] and args[0].dtype == mx.uint32:
            args = (args[0].view(mx.int32), *args[1:])  # Sampled tokens and a prompt's then share a program.
        return self._call.__get__(self._module), args, self._kwargs

    def _prompt(self) -> Call:
        if not self._tokens:
            raise Unsupported("a call whose first array is not tokens or their embeddings")
        if self._caches and not all(self._tokens in x.shape or x.size == 1 for x in self._arrays):
            raise Unsupported("a prompt with an argument that is not one row for each token")
        return Prompt(*self._operands(), self._tokens, None, self._sequences, numbers_are_data=True)

    def _step(self) -> Call:
        """An argument that is not the step's own may have another shape at each step, so it must recur first."""
        sequences, tokens, others = self._sequences, self._tokens, self._arrays[1:]
        is_regular = not self._caches or all(_is_per_token(x, sequences, tokens) for x in others)
        if not is_regular and nesting.state.whole:
            raise Unsupported("a step with an argument that is not one row for each token")
        kind = CallKind(tokens, independent=True, recurs=tokens == 1 and is_regular, sequences=sequences)
        return Step(*self._operands(), kind, self._steps.roles)

    def _split(self, why: str) -> Any:
        """Run in parts, as will the rest of this sequence's calls of the kind."""
        self._steps.reasons_to_split(self._caches)[self._kind()] = why
        return self._in_parts(why)

    def _in_parts(self, why: str) -> Any:
        if collectives.in_use:
            return self._op_by_op(why)
        return self._run(why, nesting.entered(False, self._steps, needs_caches=bool(self._caches)))

    def _op_by_op(self, why: str) -> Any:
        return self._run(why, nesting.entered(is_inside=True))

    def _run(self, why: str, nested: nesting.entered) -> Any:
        nesting.count(self._section, why)
        tokens = self._sequences * self._tokens if self._caches else 0
        with nested, pacing.paced(tokens, self._caches), collectives.in_order():
            return self._call(self._module, *self._args, **self._kwargs)


def _caches_among(values: Sequence[Any]) -> Sequence[Any]:
    for value in values:
        if type(value) in (list, tuple):
            if layers.is_caches(value):
                return value
        elif adapters.is_cache(type(value)):
            return [value]
    return ()


def _extent(first: mx.array) -> tuple[int, int]:
    """Return the sequences and their tokens, given tokens or their embeddings. Anything else has none."""
    shape = first.shape if mx.issubdtype(first.dtype, mx.integer) else first.shape[:-1]
    if len(shape) == 2:
        return shape
    return (1, shape[0]) if len(shape) == 1 and first.ndim == 2 else (0, 0)


def _is_per_token(x: mx.array, sequences: int, tokens: int) -> bool:
    if mx.issubdtype(x.dtype, mx.floating):
        return roles.is_per_token(x.shape, sequences, tokens)
    return x.shape[-1:] in ((), (tokens,)) or x.shape == (sequences,) or x.shape[:2] == (sequences, tokens)
