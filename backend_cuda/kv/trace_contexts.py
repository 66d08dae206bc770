"""What a model gets in place of its contexts during a trace."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.integers import TracedInt
from backend_cuda.compiler.ir.builder import resized
from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.kv.contexts import Contexts, buffer_shape

INTEGERS = 2
"""For each group. It has as many sizes. See ``Contexts.integers``."""


class TracedContexts:
    """The groups' axes have ``sizes``, which are in the order of their integers."""

    def __init__(self, contexts: Contexts, sizes: Sequence[int]) -> None:
        self._contexts, self._sizes = contexts, sizes
        self.written: dict[int, mx.array] = {}
        """The buffers that the step appends to, by the argument's number."""
        self.grown_shapes: dict[int, tuple[int, ...]] = {}

    def examples(self) -> list[mx.array]:
        found = list(self._contexts.arrays)
        for i, (shape, dtype, axis, group, _) in self._contexts.each.items():
            found[i] = mx.zeros(buffer_shape(shape, axis, self._size(group)), dtype)
        return found

    def arguments(self, inputs: Sequence[mx.array], integers: Sequence[TracedInt]) -> list[mx.array]:
        """Return the arrays for the model, given those of :meth:`examples`."""
        lengths = integers[::INTEGERS]
        for group, length in enumerate(lengths):
            kv_axis.set_length(self._size(group), length)
            kv_axis.set_length(self._size(group, grown=True), length + self._contexts.tokens)
        found = list(inputs)
        for i, (shape, _, axis, group, grows) in self._contexts.each.items():
            found[i] = inputs[i].reshape(resized(shape, axis, self._size(group)))
            if grows:
                opaque_ops.on_append(found[i], partial(self._append, i, inputs[i], lengths[group]))
        return found

    def _size(self, group: int, grown: bool = False) -> int:
        return self._sizes[INTEGERS * group + grown]

    def _append(self, number: int, buffer: mx.array, position: mx.array, rows: mx.array, axis: int) -> mx.array:
        shape, dtype, own_axis, group, _ = self._contexts.each[number]
        tokens = self._contexts.tokens
        is_the_step_s = axis == own_axis and kv_axis.true_shape(rows) == resized(shape, axis, tokens)
        if not is_the_step_s or rows.dtype != dtype or number in self.written:
            raise Unsupported("a cache update that is not the step's tokens")
        rows, size = rows.reshape(buffer_shape(shape, axis, tokens)), self._size(group, grown=True)
        self.written[number] = opaque_ops.cache_write(buffer, rows, position, mx.array(len(rows)), size)
        self.grown_shapes[number] = resized(shape, axis, size)
        return self.written[number].reshape(self.grown_shapes[number])
