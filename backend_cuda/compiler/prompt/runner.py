"""Replay a prompt's launches.

The work that the caches need is queued while Python goes on. What only the results need stays lazy,
so a caller who wants just the caches never pays for the last layer or the logits. A program with no caches, or with one
layer, is run for its results, so only the eager launches at its end stay lazy.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import weights
from backend_cuda.compiler.prompt import launches
from backend_cuda.compiler.prompt.eager import Eager, RowsInUse
from backend_cuda.compiler.prompt.kernel_run import Bucket, DirectRun, LazyRun
from backend_cuda.compiler.prompt.launches import INTEGERS, Launch, Limits
from backend_cuda.compiler.prompt.planner import Plan
from backend_cuda.compiler.prompt.row_kernel import RowKernel
from backend_cuda.compiler.prompt.sizes import Lengths
from backend_cuda.ops.numbers import integers_on_gpu
from backend_cuda.runtime import launch, mlx_stream
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import prompt as tuning


@dataclass
class _Step:
    op: Eager | LazyRun
    inputs: Sequence[int]
    outputs: Sequence[int]
    freed: list[int] = field(default_factory=list)
    queued: list[int] | None = None
    """The slots to submit after it."""
    ends_layer: bool = False


class _Latest(threading.local):
    """A model's blocks may be programs of their own, which then all take the same integers."""

    _key: tuple[Any, ...] = ()

    def integers(self, values: Sequence[int], gpu: Gpu) -> mx.array:
        key = tuple(values), gpu, mx.default_stream(mx.default_device())
        if key != self._key:
            self._array, self._key = integers_on_gpu(values, gpu), key
        return self._array


_latest = _Latest()


def bucket(tokens: int, smallest: int = tuning.SMALLEST_BUCKET) -> int:
    return max(1 << (tokens - 1).bit_length(), smallest)


def _limits(lengths: Lengths) -> Limits:
    return Limits(bucket(lengths.sequences * lengths.tokens), bucket(lengths.sequences, 1), bucket(lengths.tokens))


class PromptRunner:
    def __init__(self, plan: Plan, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._inputs, self._states, self._results = plan.inputs, plan.states, plan.results
        self._constants = {slot: node.attrs["array"] for slot, node in plan.weights.items()}
        self._kernel_weights: dict[int, mx.array] = {}
        if gpu:
            self._rows = weights.lay_out([(node.attrs["array"], False) for node in plan.kernel_weights.values()], gpu)
            self._kernel_weights = {slot: x.array for slot, x in zip(plan.kernel_weights, self._rows, strict=True)}
        at_once, lazy = _by_urgency(plan)
        self.launches = [*at_once, *lazy]
        self._steps = self._schedule(at_once, lazy, plan)
        eagerly_read = {slot for each in self.launches if isinstance(each.op, Eager) for slot in each.inputs}
        for slot in eagerly_read.union(plan.states, plan.results).intersection(self._kernel_weights):
            self._constants[slot] = self._kernel_weights[slot]
        self._buckets: dict[Limits, Bucket] = {}

    def _schedule(self, at_once: list[Launch], lazy: list[Launch], plan: Plan) -> list[_Step]:
        urgent = list(_runs(at_once))
        runs = [*urgent, *_runs(lazy)]
        last_read = {slot: i for i, run in enumerate(runs) for each in run for slot in each.inputs}
        last_read |= dict.fromkeys([*plan.states, *plan.results], len(runs))
        steps: list[_Step] = []
        live: list[int] = []
        unqueued: list[int] = []
        for i, run in enumerate(runs):
            made = [slot for each in run for slot in each.outputs]
            outputs = [slot for slot in made if last_read.get(slot, i) > i or slot in plan.writes]
            step = self._step(run, outputs, plan, is_urgent=i < len(urgent))
            live += step.outputs
            unqueued = [
                slot for slot in (*unqueued, *step.outputs) if last_read.get(slot, i) > i or slot in plan.writes
            ]
            step.ends_layer = any(each.ends_layer for each in run)
            if i < len(urgent) and (step.ends_layer or isinstance(step.op, RowsInUse) or i == len(urgent) - 1):
                step.queued, unqueued = unqueued, []
            step.freed = [slot for slot in live if last_read.get(slot, i) <= i and slot not in unqueued]
            live = [slot for slot in live if slot not in step.freed]
            steps.append(step)
        return steps

    def _step(self, run: list[Launch], outputs: list[int], plan: Plan, is_urgent: bool) -> _Step:
        if isinstance(run[0].op, Eager):
            return _Step(run[0].op, run[0].inputs, run[0].outputs)
        assert self._gpu
        if is_urgent and len(run) >= tuning.MIN_DIRECT_LAUNCHES and mlx_stream.can_borrow(self._gpu):
            kernels: LazyRun = DirectRun(run, outputs, self._kernel_weights, plan.buffers, self._gpu)
        else:
            kernels = LazyRun(run, outputs, self._kernel_weights)
        return _Step(kernels, kernels.inputs, outputs)

    def kernels(self, lengths: Lengths) -> list[launch.Kernel]:
        """Return the kernels of a bucket that is new, for the caller to compile side by side."""
        limits = _limits(lengths)
        if not self._gpu or limits in self._buckets:
            return []
        ops = dict.fromkeys(each.op for each in self.launches if not isinstance(each.op, Eager))
        bound = {op: launches.bind(op, limits, self._gpu) for op in ops}
        self._buckets[limits] = Bucket(limits, bound)
        return [kernel for each in bound.values() for kernel in each.kernels]

    def __call__(
        self, inputs: Sequence[mx.array], lengths: Lengths
    ) -> tuple[list[mx.array], list[mx.array], list[mx.array]]:
        """Return the states, the results, and arrays that are computed only once the KV buffers are written."""
        values = self._constants.copy()
        for number, slot in self._inputs.items():
            values[slot] = inputs[number]
        if self._gpu:
            if (limits := _limits(lengths)) not in self._buckets:
                launch.compile_all(self.kernels(lengths))
            sized = self._buckets[limits]
            values[INTEGERS] = _latest.integers(lengths.integers, self._gpu)
        queued: list[mx.array] = []
        in_flight: list[list[mx.array]] = []
        for step in self._steps:
            arrays = [values[slot] for slot in step.inputs]
            outputs = step.op(arrays, lengths) if isinstance(step.op, Eager) else step.op(arrays, sized)
            values.update(zip(step.outputs, outputs, strict=False))  # A call may return more than is read.
            del arrays, outputs
            if step.queued:
                (mx.async_eval if self._gpu else mx.eval)(queued := [values[slot] for slot in step.queued])
                if step.ends_layer and lengths.integers[0] >= tuning.PACED_TOKENS:
                    in_flight.append(queued)
                if len(in_flight) > tuning.LAYERS_AHEAD:
                    mx.eval(in_flight.pop(0))
            for slot in step.freed:
                del values[slot]
        states = [values[slot].__copy__() for slot in self._states]  # Their owners may change them in place.
        return states, [values[slot] for slot in self._results], queued


def _by_urgency(plan: Plan) -> tuple[list[Launch], list[Launch]]:
    """Split the launches into those to queue at once, and the rest. Launches that nothing needs are dropped."""
    has_caches = bool(plan.buffers or plan.states)
    is_for_results = not has_caches or sum(each.ends_layer for each in plan.launches) <= 1
    urgent, wanted = set(plan.states), set(plan.results)
    trailing = _trailing(plan.launches)
    at_once, lazy = [], []
    for each in reversed(plan.launches):
        is_wanted = not wanted.isdisjoint(each.outputs)
        is_due = is_wanted and is_for_results and trailing.isdisjoint(each.outputs)
        if is_due or each.uses_kv or not urgent.isdisjoint(each.outputs):
            at_once.append(each)
            urgent.update(each.inputs)
        elif is_wanted:
            lazy.append(each)
            wanted.update(each.inputs)
    return at_once[::-1], lazy[::-1]


def _trailing(launches: Sequence[Launch]) -> set[int]:
    """Return the outputs of eager launches, and of the fixed-size kernels that finish those, as a pooler's does."""
    found: set[int] = set()
    for op, inputs, outputs, *_ in launches:
        if isinstance(op, Eager) or (isinstance(op, RowKernel) and op.blocks and not found.isdisjoint(inputs)):
            found.update(outputs)
    return found


def _runs(launches: Sequence[Launch]) -> Iterator[list[Launch]]:
    """Group the kernels that follow each other. Each eager launch is a run of its own."""
    for is_eager, group in groupby(launches, lambda each: isinstance(each.op, Eager)):
        run = list(group)
        yield from [[each] for each in run] if is_eager else [run]
