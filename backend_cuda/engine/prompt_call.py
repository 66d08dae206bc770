"""A call of a model on any number of tokens."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import argument_axes, token_axis
from backend_cuda.compiler.frontend.integers import Scope, narrowing
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.compiler.prompt.sizes import Lengths
from backend_cuda.engine.call import Call, Function
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import FlatFunction
from backend_cuda.kv import layers, pacing
from backend_cuda.kv.layers import Spec
from backend_cuda.kv.prompts import PromptSession
from backend_cuda.runtime.launch import Kernel

_MAX_ROWS = 1 << 20
_COMPARED_TOKENS = 16
"""A prompt's program is checked on this many of its last tokens, which depend on all the others."""


class Prompt(Call):
    """Any number of ``tokens`` of one sequence, or with no caches, of each of any number of ``sequences``.

    The first ``per_token`` arrays among the arguments, by default all, may have axes along the tokens.
    """

    section = "prompt"
    recurs = True
    lengths: range
    """The numbers of tokens for which the outcome of :meth:`build` stands."""

    def __init__(
        self,
        function: Function,
        args: Any,
        kwargs: Any,
        tokens: int,
        per_token: int | None,
        sequences: int = 1,
        numbers_are_data: bool = False,
    ) -> None:
        super().__init__(function, args, kwargs, numbers_are_data)
        if sequences != 1 and self.cache:
            raise Unsupported("a prompt of several sequences")
        if not 0 < sequences < token_axis.SEQUENCES or sequences * tokens > _MAX_ROWS:
            raise Unsupported(f"a batch of {token_axis.SEQUENCES} sequences or more, or of over {_MAX_ROWS:,} tokens")
        if tokens not in token_axis.ALL_LENGTHS:
            raise Unsupported(f"a prompt of no tokens, or of over {token_axis.ALL_LENGTHS[-1]:,}")
        self.tokens, self.lengths, self._per_token = tokens, token_axis.ALL_LENGTHS, per_token
        self._sequences, self._ranges = sequences, dict[int, range]()
        self._specs = self._traced_specs()
        self.reopen()
        self.shapes = self.structure, *self._specs
        self.key = self.shapes, self._session.signature, self.gpu
        self.offset = next(iter(self._session.integers()[1:]), None)

    def _traced_specs(self, squares: bool = True) -> tuple[Spec, ...]:
        real = tuple([(x.shape, x.dtype) for x in self.arrays])
        specs = argument_axes.traced(real[: self._per_token], self.tokens, self._sequences, squares)
        return specs + real[len(specs) :]

    def reopen(self) -> None:
        self._session = PromptSession(self.cache, self.tokens)

    def integers(self) -> list[int]:
        return self._session.integers()

    @property
    def scope(self) -> Hashable:
        return self.lengths, *self._ranges.items()

    def is_within(self, scope: Any) -> bool:
        lengths, *ranges = scope
        return self.tokens in lengths and all(self._positions().value(slot) in allowed for slot, allowed in ranges)

    def _positions(self) -> Scope:
        return Scope(self.integers(), self.tokens)

    def op_by_op(self) -> Any:
        with pacing.paced(self.tokens, self.cache):
            return super().op_by_op()

    def build(self, observer: Observer) -> PromptProgram:
        function = FlatFunction(self.function, self.tree, observer)
        try:
            return self._build(function, self._specs, token_axis.ALL_LENGTHS)
        except Unsupported:
            if (specs := self._traced_specs(squares=False)) != self._specs:
                refused = self.lengths
                with suppress(Unsupported):  # A table is as wide as it is long at this one length.
                    return self._build(function, specs, range(self.tokens, self.tokens + 1))
                self.lengths = refused
            raise

    def _build(self, function: FlatFunction, specs: tuple[Spec, ...], lengths: range) -> PromptProgram:
        validity = token_axis.Validity(self.tokens, lengths, is_batch=self._sequences > 1)
        try:
            with narrowing(positions := self._positions()):
                return PromptProgram(function, self._session, specs, validity, self.gpu)
        finally:
            self.lengths = validity.lengths
            self._ranges |= positions.ranges

    def kernels(self, program: PromptProgram) -> list[Kernel]:
        return program.runner.kernels(Lengths(self.integers(), self._sequences))

    def run(self, program: PromptProgram, is_current: Callable[[], bool] | None = None) -> Any:
        return program.run(self._session, self.arrays, self.arguments, self._sequences, is_current)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        compared = min(self.tokens, _COMPARED_TOKENS)

        def last_rows(x: mx.array) -> mx.array:
            rows = [slice(-compared if size == self.tokens else None, None) for size in x.shape]
            return x[tuple(rows)] if self.tokens in x.shape else x

        mx.eval(results := [last_rows(x) * 1 for x in self._arrays_in(result)])  # A copy lets go of the other rows.
        return [*layers.newest(self.cache, compared), results]
