"""Replay a prompt's launches.

Kernels that follow each other form a segment, which ``mx.compile`` replays as one call. Segments take their weights as
arguments, so layers that are alike share one. The work is queued layer by layer while Python goes on. What only the
results need stays lazy, so a caller who wants just the caches never pays for the last layer or the logits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler import weights
from backend_cuda.compiler.ir.graph import Node
from backend_cuda.compiler.prompt import launches
from backend_cuda.compiler.prompt.eager import Eager
from backend_cuda.compiler.prompt.launches import INTEGERS, Bound, KernelOp, Launch
from backend_cuda.compiler.prompt.planner import Plan
from backend_cuda.compiler.prompt.sizes import Lengths
from backend_cuda.ops.numbers import integers_on_gpu
from backend_cuda.runtime import launch
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning.prompt import LAYERS_AHEAD, PACED_TOKENS, SMALLEST_BUCKET

Function = Callable[..., Sequence[mx.array]]


class _Segment(NamedTuple):
    """Kernels in a row. Arrays are numbered from its inputs on, in the order that they are made. It holds none."""

    ops: tuple[KernelOp, ...]
    operands: tuple[tuple[int, ...], ...]
    outputs: tuple[int, ...]
    is_replayed: bool


@dataclass
class _Step:
    """An eager launch, or the number of a segment."""

    op: Eager | int
    inputs: Sequence[int]
    outputs: Sequence[int]
    freed: list[int] = field(default_factory=list)
    queued: list[int] | None = None
    """The slots to submit after it, if it ends a layer."""


def bucket(tokens: int) -> int:
    return max(1 << (tokens - 1).bit_length(), SMALLEST_BUCKET)


class PromptRunner:
    def __init__(
        self,
        appends: Sequence[Sequence[Node]],
        states: Sequence[Node],
        results: Sequence[Node],
        first_argument: int,
        gpu: Gpu | None,
    ) -> None:
        plan, self._gpu = Plan(appends, states, results, first_argument, gpu), gpu
        self._inputs, self._states, self._results = plan.inputs, plan.states, plan.results
        self._constants = {slot: node.attrs["array"] for slot, node in plan.weights.items()}
        if gpu:
            self._rows = weights.lay_out([(node.attrs["array"], False) for node in plan.kernel_weights.values()], gpu)
            self._constants |= {slot: rows.array for slot, rows in zip(plan.kernel_weights, self._rows, strict=True)}
        at_once, lazy = _by_urgency(plan)
        self.launches = [*at_once, *lazy]
        self._segments: dict[_Segment, int] = {}
        self._steps = self._schedule(at_once, lazy, plan)
        self._buckets: dict[int, list[Function]] = {}

    def _schedule(self, at_once: list[Launch], lazy: list[Launch], plan: Plan) -> list[_Step]:
        urgent = list(_runs(at_once, plan.exact))
        runs = [*urgent, *_runs(lazy, plan.exact)]
        last_read = {slot: i for i, run in enumerate(runs) for each in run for slot in each.inputs}
        last_read |= dict.fromkeys([*plan.states, *plan.results], len(runs))
        steps: list[_Step] = []
        live: list[int] = []
        unqueued: list[int] = []
        for i, run in enumerate(runs):
            made = [slot for each in run for slot in each.outputs]
            step = self._step(run, [slot for slot in made if last_read.get(slot, i) > i or slot in plan.writes], plan)
            live += step.outputs
            unqueued = [
                slot for slot in (*unqueued, *step.outputs) if last_read.get(slot, i) > i or slot in plan.writes
            ]
            if i < len(urgent) and (run[-1].ends_layer or i == len(urgent) - 1):
                step.queued, unqueued = unqueued, []
            step.freed = [slot for slot in live if last_read.get(slot, i) <= i and slot not in unqueued]
            live = [slot for slot in live if slot not in step.freed]
            steps.append(step)
        return steps

    def _step(self, run: list[Launch], outputs: list[int], plan: Plan) -> _Step:
        if isinstance(run[0].op, Eager):
            return _Step(run[0].op, run[0].inputs, run[0].outputs)
        made = [slot for each in run for slot in each.outputs]
        inputs = list(dict.fromkeys(slot for each in run for slot in each.inputs if slot not in made))
        numbers = {slot: i for i, slot in enumerate([*inputs, *made])}

        def renumbered(slots: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers[slot] for slot in slots)

        ops = tuple(each.op for each in run if not isinstance(each.op, Eager))
        operands = tuple(renumbered(each.inputs) for each in run)
        segment = _Segment(ops, operands, renumbered(outputs), is_replayed=plan.exact.isdisjoint(inputs))
        return _Step(self._segments.setdefault(segment, len(self._segments)), inputs, outputs)

    def _bind(self, max_tokens: int) -> list[Function]:
        """Return each segment's function, having compiled their kernels side by side."""
        assert self._gpu
        ops = [op for segment in self._segments for op in segment.ops]
        bound = {op: launches.bind(op, max_tokens, self._gpu) for op in dict.fromkeys(ops)}
        launch.compile_all([kernel for each in bound.values() for kernel in each.kernels])
        functions: list[Function] = []
        for segment in self._segments:
            function = partial(_run_segment, segment, [bound[op] for op in segment.ops])
            functions.append(
                launch.replayed((segment, max_tokens, self._gpu), function) if segment.is_replayed else function
            )
        return functions

    def __call__(
        self, inputs: Sequence[mx.array], integers: Sequence[int]
    ) -> tuple[list[mx.array], list[mx.array], list[mx.array]]:
        """Return the states, the results, and arrays that are computed only once the KV buffers are written."""
        lengths, values = Lengths(integers), self._constants.copy()
        for number, slot in self._inputs.items():
            values[slot] = inputs[number]
        functions: list[Function] = []
        if self._gpu:
            max_tokens = bucket(lengths.tokens)
            if max_tokens not in self._buckets:
                self._buckets[max_tokens] = self._bind(max_tokens)
            functions = self._buckets[max_tokens]
            values[INTEGERS] = integers_on_gpu(integers, self._gpu)
        in_flight: list[list[mx.array]] = []
        for step in self._steps:
            arrays = [values[slot] for slot in step.inputs]
            outputs = functions[step.op](*arrays) if isinstance(step.op, int) else step.op(arrays, lengths)
            values.update(zip(step.outputs, outputs, strict=False))  # A call may return more than is read.
            del arrays, outputs
            if step.queued:
                self._queue([values[slot] for slot in step.queued], in_flight, lengths.tokens)
            for slot in step.freed:
                del values[slot]
        states = [values[slot].__copy__() for slot in self._states]  # Their owners may change them in place.
        return states, [values[slot] for slot in self._results], in_flight[-1] if in_flight else []

    def _queue(self, arrays: list[mx.array], in_flight: list[list[mx.array]], tokens: int) -> None:
        (mx.async_eval if self._gpu else mx.eval)(arrays)
        in_flight.append(arrays)
        if len(in_flight) > LAYERS_AHEAD:
            oldest = in_flight.pop(0)
            if tokens >= PACED_TOKENS:
                mx.eval(oldest)


def _by_urgency(plan: Plan) -> tuple[list[Launch], list[Launch]]:
    """Split the launches into those that the caches need, and the rest. Launches that nothing needs are dropped."""
    urgent, wanted = set(plan.states), set(plan.results)
    at_once, lazy = [], []
    for each in reversed(plan.launches):
        if each.uses_kv or not urgent.isdisjoint(each.outputs):
            at_once.append(each)
            urgent.update(each.inputs)
        elif not wanted.isdisjoint(each.outputs):
            lazy.append(each)
            wanted.update(each.inputs)
    return at_once[::-1], lazy[::-1]


def _runs(launches: Sequence[Launch], exact: set[int]) -> Iterator[list[Launch]]:
    """Group the kernels that can be replayed together. Each other launch is a run of its own."""
    run: list[Launch] = []
    for each in launches:
        stands_alone = isinstance(each.op, Eager) or not exact.isdisjoint(each.inputs)
        if stands_alone and run:
            yield run
            run = []
        run.append(each)
        if stands_alone or each.ends_layer:
            yield run
            run = []
    if run:
        yield run


def _run_segment(segment: _Segment, bound: Sequence[Bound], *inputs: mx.array) -> list[mx.array]:
    values, tables = list(inputs), launches.Tables()
    for operands, (_, run) in zip(segment.operands, bound, strict=True):
        values += run([values[number] for number in operands], tables)
    return [values[slot] for slot in segment.outputs]
