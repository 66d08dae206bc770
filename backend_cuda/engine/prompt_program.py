"""A prompt of any length, traced and built."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.graph import Op, Unsupported
from backend_cuda.compiler.ir.verify import verify
from backend_cuda.compiler.passes import attention, layout
from backend_cuda.compiler.passes.rewrite import Rule, rewrite
from backend_cuda.compiler.prompt import batches
from backend_cuda.compiler.prompt.planner import Plan
from backend_cuda.compiler.prompt.runner import PromptRunner
from backend_cuda.compiler.prompt.sizes import Lengths, check_constants, check_sizes
from backend_cuda.engine.trees import Arguments, FlatFunction
from backend_cuda.kv.layers import Spec
from backend_cuda.kv.prompts import PromptSession
from backend_cuda.kv.trace_prompt import trace_prompt
from backend_cuda.runtime.probe import Gpu

_RULES = [*attention.RULES, Rule(Op.CAST, layout.cast_before_broadcast)]
_KERNEL_RULES = [*_RULES, Rule(Op.SLICE, layout.end_of_sort_to_top_k)]


class PromptProgram:
    """It serves the lengths that ``validity`` is left with."""

    def __init__(
        self,
        function: FlatFunction,
        session: PromptSession,
        arguments: Sequence[Spec],
        validity: token_axis.Validity,
        gpu: Gpu | None,
    ) -> None:
        with token_axis.tracing(validity):
            traced = trace_prompt(function, session, arguments)
        first_argument = len(session.states)
        check_constants(traced.outputs, validity.sizes)  # The rules fold some into attributes.
        traced = traced.rewritten(partial(rewrite, rules=_KERNEL_RULES if gpu else _RULES))
        results = traced.results
        wholes: batches.Wholes = {}
        if validity.is_batch:
            verify(results)
            results, wholes = batches.one_sequence(results)
        appends = [node for own in traced.appends for node in own]
        states = [node for own in traced.states for node in own if node]
        self.outputs = [*appends, *states, *results]
        fewest_tokens = check_sizes(self.outputs, states, results)
        validity.split_at(fewest_tokens)
        if validity.real < fewest_tokens:
            raise Unsupported("a prompt that is shorter than the slices that the model takes of it")
        verify(self.outputs)
        self.results, self._specs, self._states = function.results, traced.specs, traced.states
        self.runner = PromptRunner(Plan(traced.appends, states, results, first_argument, wholes, gpu), gpu)

    def run(
        self,
        session: PromptSession,
        arrays: list[mx.array],
        arguments: Arguments,
        sequences: int,
        is_current: Callable[[], bool] | None = None,
    ) -> Any:
        """Raises ``Unsupported``, having changed nothing, if the caches do not fit or the program is not current.

        That is asked once the work is queued. The work is then harmless, since it only writes rows that are not in use.
        """
        buffers = session.buffers(self._specs)
        inputs = [*session.states, *arrays, *(buffer for own in buffers for buffer in own)]
        integers = session.integers()
        states, results, queued = self.runner(inputs, Lengths(integers, sequences))
        if is_current and not is_current():
            mx.eval(queued)
            raise Unsupported("a model that has changed")
        remaining = iter(states)
        session.end(buffers, [[node and next(remaining) for node in own] for own in self._states], queued)
        return arguments.finish(self.results, results, integers, session.tokens)
