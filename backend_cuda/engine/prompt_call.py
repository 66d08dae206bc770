"""A call of a model on any number of tokens."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import weights
from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.call import Call, Function
from backend_cuda.engine.guard.observer import Observer
from backend_cuda.engine.prompt_program import PromptProgram
from backend_cuda.engine.trees import FlatFunction, arrays_in
from backend_cuda.kv import layers, pacing
from backend_cuda.kv.prompts import PromptSession

_COMPARED_TOKENS = 16
"""A prompt's program is checked on this many of its last tokens, which depend on all the others."""


class Prompt(Call):
    """Any number of ``tokens`` of one sequence.

    The first ``per_token`` arrays among the arguments, by default all, have the tokens along their second axis.
    """

    section = "prompt"
    recurs = True

    def __init__(
        self, function: Function, args: Any, kwargs: Any, tokens: int, per_token: int | None, sequences: int = 1
    ) -> None:
        super().__init__(function, args, kwargs)
        if not self.cache:
            raise Unsupported("a cache that is not one of mlx-lm's")
        if tokens not in token_axis.ALL_LENGTHS:
            raise Unsupported(f"a prompt of no tokens, or of over {token_axis.ALL_LENGTHS[-1]:,}")
        by_token = self.arrays[:per_token]
        if any(x.shape[:2] != (1, tokens) for x in by_token):
            raise Unsupported("a prompt with an argument that is not one row for each token")
        self.tokens, self.lengths = tokens, token_axis.ALL_LENGTHS
        self.reopen()
        self._specs = [((1, token_axis.TOKENS, *x.shape[2:]), x.dtype) for x in by_token]
        self._specs += [(x.shape, x.dtype) for x in self.arrays[len(by_token) :]]
        self.shapes = self.tree, *self._specs
        self.key = self.shapes, self._session.signature, self.gpu
        self.offset = next(iter(self._session.integers()[1:]), None)

    def reopen(self) -> None:
        self._session = PromptSession(self.cache, self.tokens)

    def op_by_op(self) -> Any:
        with pacing.paced(self.tokens, self.cache):
            return super().op_by_op()

    def build(self, observer: Observer, result: Any) -> PromptProgram:
        mx.eval(self._cache_states())
        if weights.lazy_bytes(observer.reads.arrays):  # Otherwise the logits wait until they are sure to be needed.
            mx.eval(arrays_in(result))
        function, validity = FlatFunction(self.function, self.tree, observer), token_axis.Validity(self.tokens)
        try:
            return PromptProgram(function, self._session, self._specs, validity, self.gpu)
        finally:
            self.lengths = validity.lengths

    def run(self, program: PromptProgram, is_current: Callable[[], bool] | None = None) -> Any:
        return program.run(self._session, self.arrays, self.cache, is_current)

    def outcome(self, result: Any) -> list[list[mx.array]]:
        compared = min(self.tokens, _COMPARED_TOKENS)

        def last_rows(x: mx.array) -> mx.array:
            return x[:, -compared:] if x.shape[:2] == (1, self.tokens) else x

        mx.eval(results := [last_rows(x) * 1 for x in arrays_in(result)])  # A copy lets go of the other rows.
        return [*layers.newest(self.cache, compared), results]
