"""Trace a decode step on proxies of its caches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.integers import TracedInt
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.compiler.passes import attention, top_k
from backend_cuda.compiler.passes.rewrite import rewrite
from backend_cuda.kv import layers, proxies, trace_contexts
from backend_cuda.kv.contexts import Contexts
from backend_cuda.kv.layers import CacheLayout
from backend_cuda.kv.positions import KVGroup
from backend_cuda.kv.sessions import Session, stacked, unstacked

Function = Callable[[list[Any], list[mx.array], Sequence[TracedInt]], Sequence[mx.array]]

_INTEGERS = 5  # For each group. See ``KVPosition.integers``.
_LENGTH, _VISIBLE = 2, 4  # Which of them count the rows in use, and the last of those that the step sees.


class TracedStep(NamedTuple):
    """Its inputs are the session's arrays and then the arguments, each context in its buffer.

    Its integers are the session's, then the contexts', and then the numbers among the arguments.
    """

    state: list[Node]
    """The session's new arrays."""
    appends: list[Node]
    """The writes into contexts."""
    results: list[Node]
    first_argument: int
    grown_shapes: dict[int, tuple[int, ...]]
    """By its number, the shape of each argument once it has grown."""
    sizes: list[int]
    """For each group of the session and then of the contexts, the size that stands for its length after the step."""
    axes: dict[int, tuple[int, int]]
    """For each size that stands for a length, its group and the slot of that length."""
    cache_groups: int
    visible: dict[int, int]
    """For the size of each group of chunked caches, the slot of the rows that the step sees."""

    def sized(self, outputs: Sequence[Node], capacities: Sequence[int]) -> list[Node]:
        """Return the graph of ``outputs`` for buffers of these capacities, one for each group."""
        bounds = {
            size: kv_axis.Bounds(capacities[group], slot, self.visible.get(size))
            for size, (group, slot) in self.axes.items()
        }
        return kv_axis.resolve(outputs, bounds)

    def cuts(self, result: Node) -> list[tuple[int, int]]:
        """Return each axis of a result that has spare rows, with the slot of its length."""
        found = [(axis, *self.axes[size]) for axis, size in enumerate(result.shape) if size in self.axes]
        if any(group < self.cache_groups for _, group, _ in found):
            raise Unsupported("a result as long as a cache")
        return [(axis, slot) for axis, _, slot in found]


def trace_step(function: Function, session: Session, contexts: Contexts, numbers: int = 0) -> TracedStep:
    """Return the graph of ``function(caches, arrays, numbers)``."""
    sizes = kv_axis.SIZES[: len(session.groups)]
    context_sizes = kv_axis.SIZES[len(sizes) :][: trace_contexts.INTEGERS * len(contexts.lengths)]
    traced_contexts = trace_contexts.TracedContexts(contexts, context_sizes)
    first_context, first_number = _INTEGERS * len(sizes), _INTEGERS * len(sizes) + len(context_sizes)
    buffers = [
        mx.zeros((*shape[:2], sizes[layout.group], shape[3]), dtype)
        for layout in layers.flat(session.layouts)
        if layout.group is not None
        for shape, dtype in filter(None, layout.specs)
    ]
    stacks = [mx.zeros((count, *shape), dtype) for (shape, dtype), count in session.stacks.items()]
    paddings = [mx.zeros(group.batch, mx.int32) for group in session.groups if group.batch for _ in range(2)]

    def step(inputs: list[mx.array], integers: list[TracedInt]) -> list[mx.array]:
        remaining = iter(inputs)
        own_buffers = iter([next(remaining) for _ in buffers])
        states = unstacked(session.stacks, [next(remaining) for _ in stacks])
        groups = []
        for i, group in enumerate(session.groups):
            padding = (next(remaining), next(remaining)) if group.batch else ()
            groups.append(_TracedGroup(group, sizes[i], *integers[_INTEGERS * i : _INTEGERS * (i + 1)], *padding))
            kv_axis.set_length(sizes[i], groups[i].rows_in_use(), groups[i].first_row())
        kv, recurrent = [], []

        def make(layout: CacheLayout) -> Any:
            if layout.group is None:
                proxy = proxies.for_recurrent(layout, [spec and next(states[spec]) for spec in layout.specs])
                recurrent.append((proxy, layout.specs))
                return proxy
            traced = groups[layout.group]
            write = partial(traced.write, [next(own_buffers) for _ in layout.specs])
            kv.append(proxies.for_kv(layout, traced, write))
            return kv[-1]

        caches = proxies.build(session.layouts, make)
        arrays = traced_contexts.arguments(list(remaining), integers[first_context:first_number])
        results = function(caches, arrays, integers[first_number:])
        for proxy, specs in recurrent:
            if tuple((x.shape, x.dtype) if isinstance(x, mx.array) else x for x in proxy.cache) != specs:
                raise Unsupported("a recurrent state that changes its shape or dtype")
        new_states = stacked(x for proxy, _ in recurrent for x in proxy.cache if x is not None)
        return [*(x for proxy in kv for x in proxy.written()), *new_states, *traced_contexts.written.values(), *results]

    own = [*buffers, *stacks, *paddings]
    outputs = rewrite(trace(step, [*own, *traced_contexts.examples()], first_number + numbers), attention.RULES)
    first_append = len(buffers) + len(stacks)
    first_result = first_append + len(traced_contexts.written)
    axes = {size: (i, _INTEGERS * i + _LENGTH) for i, size in enumerate(sizes)}
    for i, size in enumerate(context_sizes):
        axes[size] = len(sizes) + i // trace_contexts.INTEGERS, first_context + i
    outputs = top_k.find(outputs, {size: slot for size, (_, slot) in axes.items()})
    return TracedStep(
        state=outputs[:first_append],
        appends=outputs[first_append:first_result],
        results=outputs[first_result:],
        first_argument=len(own),
        grown_shapes=traced_contexts.grown_shapes,
        sizes=[*sizes, *context_sizes[1 :: trace_contexts.INTEGERS]],
        axes=axes,
        cache_groups=len(sizes),
        visible={sizes[i]: _INTEGERS * i + _VISIBLE for i, group in enumerate(session.groups) if group.chunk},
    )


class _TracedGroup(NamedTuple):
    """The counters of a ``KVPosition``."""

    group: KVGroup
    size: int
    seen: TracedInt
    next_row: TracedInt
    length: TracedInt
    sequences: TracedInt
    visible: TracedInt
    shifts: mx.array | None = None
    firsts: mx.array | None = None

    def offset(self) -> mx.array:
        return self.seen if self.shifts is None else self.seen + self.shifts

    def rows_in_use(self) -> TracedInt:
        """Without a window that is the new offset, and a model may rely on it."""
        if self.group.chunk:
            return self.visible
        return self.length if self.group.window else self.seen + self.group.tokens

    def first_row(self) -> mx.array | None:
        return self.length - self.visible if self.group.chunk else None

    def start(self) -> mx.array:
        end = self.seen + self.group.tokens
        return kv_axis.first_position(self.size, end, end - self.visible)

    def write(self, buffers: list[mx.array], number: int, rows: mx.array) -> mx.array:
        batch, heads, size, width = kv_axis.true_shape(buffers[number])
        if rows.shape != (batch, heads, self.group.tokens, width):
            raise Unsupported("a cache update that is not the step's tokens")
        if not width:  # A model that needs only keys may store values of no width.
            return buffers[number]
        sequences = self.sequences if self.group.batch and batch > 2 else mx.array(batch)
        return opaque_ops.cache_write(buffers[number], rows, self.next_row, sequences, size)

    def mask(self, window: int | None, as_array: bool) -> mx.array | str | None:
        is_narrow = window is not None and not (self.group.window and self.group.window <= window)
        if self.group.tokens > 1:  # No row has been used twice yet.
            ages = self.next_row + mx.arange(self.group.tokens)[:, None] - mx.arange(self.size)
            if is_narrow:
                return (ages >= 0) & (ages < window)
            return ages >= 0 if as_array else "causal"
        if not is_narrow and self.firsts is None:
            return None
        if is_narrow and self.group.keep:
            raise Unsupported("a window inside a rotating cache that keeps its first tokens")
        ages = self.next_row - mx.arange(self.size)
        ages = mx.where(ages < 0, ages + self.length, ages) if self.group.window else ages[None]
        if self.firsts is None:
            return ages < window
        is_real = ages <= (self.seen - self.firsts).reshape(-1, 1, 1, 1)
        return is_real & (ages < window) if is_narrow else is_real
