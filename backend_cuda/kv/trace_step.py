"""Trace a decode step on proxies of its caches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.kv import layers, proxies
from backend_cuda.kv.layers import CacheLayout
from backend_cuda.kv.positions import KVGroup
from backend_cuda.kv.sessions import Session, stacked, unstacked

Function = Callable[[list[Any], list[mx.array]], Sequence[mx.array]]

_INTEGERS = 4  # For each group. See ``KVPosition.integers``.
_LENGTH = 2  # Which of them counts the rows in use.


def trace_step(function: Function, session: Session, arrays: Sequence[mx.array]) -> list[Node]:
    """Return the graph of ``function(caches, arrays)``, for :func:`sized`.

    Its inputs are the session's arrays, then ``arrays``. Its outputs are the caches' new arrays, then the results.
    """
    sizes = kv_axis.SIZES[: len(session.groups)]
    buffers = [
        mx.zeros((*shape[:2], sizes[layout.group], shape[3]), dtype)
        for layout in layers.flat(session.layouts)
        if layout.group is not None
        for shape, dtype in filter(None, layout.specs)
    ]
    stacks = [mx.zeros((count, *shape), dtype) for (shape, dtype), count in session.stacks.items()]
    paddings = [mx.zeros(group.batch, mx.int32) for group in session.groups if group.batch for _ in range(2)]

    def step(inputs: list[mx.array], integers: list[mx.array]) -> list[mx.array]:
        remaining = iter(inputs)
        own_buffers = iter([next(remaining) for _ in buffers])
        states = unstacked(session.stacks, [next(remaining) for _ in stacks])
        groups = []
        for i, group in enumerate(session.groups):
            padding = (next(remaining), next(remaining)) if group.batch else ()
            groups.append(_TracedGroup(group, sizes[i], *integers[_INTEGERS * i : _INTEGERS * (i + 1)], *padding))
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

        results = function(proxies.build(session.layouts, make), list(remaining))
        for proxy, specs in recurrent:
            if tuple((x.shape, x.dtype) if isinstance(x, mx.array) else x for x in proxy.cache) != specs:
                raise Unsupported("a recurrent state that changes its shape or dtype")
        new_states = stacked(x for proxy, _ in recurrent for x in proxy.cache if x is not None)
        return [*(x for proxy in kv for x in proxy.written()), *new_states, *results]

    return trace(step, [*buffers, *stacks, *paddings, *arrays], _INTEGERS * len(sizes))


def sized(outputs: Sequence[Node], capacities: Sequence[int]) -> list[Node]:
    """Return a traced step's graph for buffers of these capacities, one for each group."""
    bounds = {kv_axis.SIZES[i]: kv_axis.Bounds(rows, _INTEGERS * i + _LENGTH) for i, rows in enumerate(capacities)}
    return kv_axis.resolve(outputs, bounds)


class _TracedGroup(NamedTuple):
    """The counters of a ``KVPosition``."""

    group: KVGroup
    size: int
    seen: mx.array
    next_row: mx.array
    length: mx.array
    sequences: mx.array
    shifts: mx.array | None = None
    firsts: mx.array | None = None

    def offset(self) -> mx.array:
        return self.seen.__copy__() if self.shifts is None else self.seen + self.shifts

    def write(self, buffers: list[mx.array], number: int, rows: mx.array) -> mx.array:
        batch, heads, _, width = kv_axis.true_shape(buffers[number])
        if rows.shape != (batch, heads, self.group.tokens, width):
            raise Unsupported("a cache update that is not the step's tokens")
        sequences = self.sequences if self.group.batch and batch > 2 else mx.array(batch)
        return opaque_ops.cache_write(buffers[number], rows, self.next_row, sequences)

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
