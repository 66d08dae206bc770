"""Trace a prompt of any length on proxies of its caches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.token_axis import TOKENS
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.compiler.passes import top_k
from backend_cuda.kv import proxies
from backend_cuda.kv.layers import CacheLayout, Spec
from backend_cuda.kv.positions import KVGroup
from backend_cuda.kv.prompts import PromptSession


class TracedPrompt(NamedTuple):
    appends: list[list[Node]]
    """What is written into each KV cache's buffers."""
    states: list[list[Node | None]]
    """Each recurrent cache's new states."""
    results: list[Node]
    specs: dict[int, list[Spec]]
    """Of each KV cache's buffers. One of no width is not written."""

    @property
    def outputs(self) -> list[Node]:
        lists: list[Sequence[Node | None]] = [*self.appends, *self.states, self.results]
        return [node for own in lists for node in own if node]

    def rewritten(self, rewrite: Callable[[list[Node]], Sequence[Node]]) -> "TracedPrompt":
        return _unflattened(rewrite(self.outputs), self.appends, self.states, self.specs)


def trace_prompt(
    function: Callable[[list[Any], list[mx.array]], Sequence[mx.array]],
    session: PromptSession,
    arguments: Sequence[Spec],
) -> TracedPrompt:
    """Return the graph of ``function(caches, arrays)``. ``arguments`` has the arrays' traced shapes.

    The inputs and the integers are as ``PromptSession`` lists them.
    """
    examples = [*session.states, *(mx.zeros(shape, dtype) for shape, dtype in arguments)]
    appends: list[list[mx.array]] = []
    states: list[list[mx.array | None]] = []
    specs: dict[int, list[Spec]] = {}

    def prompt(inputs: list[mx.array], integers: list[mx.array]) -> list[mx.array]:
        remaining, next_slot = iter(inputs), len(inputs)
        groups = [
            _TracedGroup(group._replace(tokens=TOKENS), kv_axis.SIZES[i], *integers[1 + 2 * i : 3 + 2 * i])
            for i, group in enumerate(session.groups)
        ]
        for each in groups:
            holds_all = not (each.group.window or each.group.chunk)
            kv_axis.set_length(each.size, (each.seen if holds_all else each.next_row) + TOKENS)
        kv, recurrent = list[proxies.KVProxy](), list[proxies.RecurrentProxy]()

        def make(layout: CacheLayout) -> Any:
            nonlocal next_slot
            if layout.group is None:
                recurrent.append(proxies.for_recurrent(layout, [spec and next(remaining) for spec in layout.specs]))
                return recurrent[-1]
            traced = groups[layout.group]
            dtypes = session.dtypes[len(kv)] if session.dtypes else None
            kv.append(proxies.for_kv(layout, traced, partial(traced.write, next_slot, dtypes)))
            next_slot += 6 if layout.packing else 2
            return kv[-1]

        results = function(proxies.build(session.layouts, make), list(remaining))
        specs.update((i, [(kv_axis.true_shape(x), x.dtype) for x in proxy.written()]) for i, proxy in enumerate(kv))
        appends.extend([x for x in proxy.written() if x.shape[3]] for proxy in kv)
        states.extend(proxy.cache for proxy in recurrent)
        arrays = [x for own in (*appends, *states) for x in own if x is not None]
        if not all(isinstance(x, mx.array) for x in arrays):
            raise Unsupported("a recurrent cache that holds more than arrays")
        return [*arrays, *results]

    outputs = trace(prompt, examples, 1 + 2 * len(session.groups))
    lengths = {kv_axis.SIZES[i]: ~(2 + 2 * i) for i in range(len(session.groups))}  # See ``integers.Scope``.
    return _unflattened(top_k.find(outputs, lengths), appends, states, specs)


def _unflattened(outputs: Sequence[Node], appends: Sequence[Any], states: Sequence[Any], specs: Any) -> TracedPrompt:
    """Give the outputs the structure that ``appends`` and ``states`` have."""
    nodes = iter(outputs)
    return TracedPrompt(
        [[next(nodes) for _ in own] for own in appends],
        [[None if x is None else next(nodes) for x in own] for own in states],
        list(nodes),
        specs,
    )


class _TracedGroup(NamedTuple):
    group: KVGroup
    size: int
    seen: mx.array
    next_row: mx.array

    def offset(self) -> mx.array:
        return self.seen[None] if self.group.batch else self.seen.__copy__()

    def start(self) -> mx.array:
        return kv_axis.first_position(self.size, self.seen + TOKENS, self.seen - self.next_row)

    def write(self, first_slot: int, dtypes: Sequence[mx.Dtype] | None, number: int, rows: mx.array) -> mx.array:
        rows = rows.astype(dtypes[number]) if dtypes else rows
        if len(rows) != 1:
            raise Unsupported("a cache update that is not the step's tokens")
        return opaque_ops.kv_append(rows, self.next_row, self.size, first_slot + number)

    def mask(self, window: int | None, as_array: bool) -> mx.array | str:
        window = window or self.group.window
        return opaque_ops.causal_mask(self.next_row, self.size, window) if window or as_array else "causal"
