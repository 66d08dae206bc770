"""Kernels that follow each other in a prompt, with no eager launch between them."""

import threading
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from backend_cuda.compiler.prompt.launches import Bound, Launch, Limits
from backend_cuda.runtime import direct, mlx_stream
from backend_cuda.runtime.addresses import Addresses
from backend_cuda.runtime.launch import KernelCall, Placeholder, Shape
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import prompt as tuning


class Bucket(NamedTuple):
    limits: Limits
    bound: Mapping[Any, Bound]
    """By op."""


class LazyRun:
    """Each kernel is a node of MLX's graph."""

    def __init__(self, launches: Sequence[Launch], outputs: Sequence[int], weights: Mapping[int, mx.array]) -> None:
        self._launches, self.outputs = launches, outputs
        made = {slot for each in launches for slot in each.outputs}
        read = dict.fromkeys(slot for each in launches for slot in each.inputs if slot not in made)
        self.inputs = [slot for slot in read if slot not in weights]
        """In the order of their first use, as the outputs are."""
        self._weights = {slot: weights[slot] for slot in read if slot in weights}

    def __call__(self, arrays: Sequence[mx.array], bucket: Bucket) -> Sequence[mx.array]:
        values = self._weights | dict(zip(self.inputs, arrays, strict=True))
        _run(self._launches, values, bucket)
        return [values[slot] for slot in self.outputs]


class _Chunk(NamedTuple):
    """Launches, the inputs that no earlier chunk reads, and the run's outputs among theirs."""

    launch: direct.LaunchList
    inputs: slice
    shapes: list[Shape]
    dtypes: list[mx.Dtype]
    entries: np.ndarray
    """Of those inputs and outputs, in the table of addresses."""


class _InFlight(threading.local):
    """The runs whose large scratch buffers MLX may still hold. A model's blocks may each be a run."""

    def __init__(self) -> None:
        self._runs = deque[tuple[mx.array, int]]()

    def make_room(self) -> None:
        runs = self._runs
        while len(runs) > 1 and sum(size for _, size in runs) > tuning.SCRATCH_BYTES_AHEAD:
            mx.eval(runs.popleft()[0])

    def add(self, done: mx.array, scratch: mx.array) -> None:
        if scratch.nbytes >= tuning.PACED_SCRATCH_BYTES:
            self._runs.append((done, scratch.nbytes))


_in_flight = _InFlight()


class DirectRun(LazyRun):
    """The kernels are launched at once, on MLX's stream. Only the run's outputs are arrays.

    ``buffers`` are the slots of KV buffers. No launch depends on a size that can change, other than their capacities.
    """

    _last: mx.array | None = None

    def __init__(
        self,
        launches: Sequence[Launch],
        outputs: Sequence[int],
        weights: Mapping[int, mx.array],
        buffers: Container[int],
        gpu: Gpu,
    ) -> None:
        super().__init__(launches, outputs, weights)
        self._gpu = gpu
        self._buffers = [i for i, slot in enumerate(self.inputs) if slot in buffers]
        self._locate_weights()
        self._recorded: dict[tuple[int, ...], list[_Chunk]] = {}
        """By the bucket and the KV buffers' capacities."""

    def __del__(self) -> None:
        """MLX does not know that the last run reads the weights, and might free them."""
        if self._last is not None and mx:
            mx.eval(self._last)

    def __call__(self, arrays: Sequence[mx.array], bucket: Bucket) -> Sequence[mx.array]:
        key = *bucket.limits, *[arrays[i].shape[2] for i in self._buffers]
        if (chunks := self._recorded.get(key)) is None:
            if len(self._recorded) >= tuning.MAX_LAUNCH_LISTS:
                self._recorded.clear()
            chunks = self._recorded[key] = self._record(arrays, bucket)
        if not self._addresses.hold():
            self._locate_weights()
        _in_flight.make_room()
        table, loan = self._table.copy(), mlx_stream.Loan(self._gpu)
        try:
            for launch, inputs, shapes, dtypes, entries in chunks:
                table[entries] = loan.prepare(arrays[inputs], shapes, dtypes)
                launch(loan.stream, table)
        finally:
            ended = loan.end()
        scratch, *outputs, self._last = ended
        _in_flight.add(self._last, scratch)
        return outputs

    def _locate_weights(self) -> None:
        """The table of addresses has the weights first."""
        found = Addresses(list(self._weights.values()), self._gpu)
        self._table = np.array(found.values + [0] * (len(self.inputs) + len(self.outputs) + 2), np.int64)
        self._addresses = found

    def _record(self, arrays: Sequence[mx.array], bucket: Bucket) -> list[_Chunk]:
        calls: list[KernelCall] = []
        known = self._weights | dict(zip(self.inputs, arrays, strict=True))
        values = {slot: Placeholder(x.shape, x.dtype, calls) for slot, x in known.items()}
        parts = []
        for launches in _chunks(self._launches):
            start = len(calls)
            _run(launches, values, bucket)
            parts.append((calls[start:], {slot for each in launches for slot in (*each.inputs, *each.outputs)}))
        memory = direct.MemoryPlan(calls, [values[slot] for slot in (*known, *self.outputs)])
        scratch = Placeholder((memory.scratch_bytes // direct.ALIGNMENT + 1, direct.ALIGNMENT), mx.uint8, calls)
        memory.places[scratch] = memory.scratch, 0

        chunks, seen, taken = list[_Chunk](), set[int](), 0
        for own_calls, slots in parts:
            new, seen = slots - seen, seen | slots
            inputs = [values[slot] for slot in self.inputs if slot in new]
            outputs = [scratch] * (not chunks) + [values[slot] for slot in self.outputs if slot in new]
            entries = np.array([memory.places[each][0] for each in (*inputs, *outputs)], np.intp)
            shapes, dtypes = [each.shape for each in outputs], [each.dtype for each in outputs]
            launch = direct.LaunchList(own_calls, memory)
            chunks.append(_Chunk(launch, slice(taken, taken + len(inputs)), shapes, dtypes, entries))
            taken += len(inputs)
        return chunks


def _run(launches: Sequence[Launch], values: dict[int, Any], bucket: Bucket) -> None:
    for op, inputs, outputs, *_ in launches:
        values.update(zip(outputs, bucket.bound[op].run([values[slot] for slot in inputs]), strict=True))


def _chunks(launches: Sequence[Launch]) -> Iterator[Sequence[Launch]]:
    """Cut the launches into chunks of ever more layers."""
    start, layers, next_cut = 0, 0, tuning.FIRST_CHUNK_LAYERS
    for end, each in enumerate(launches, 1):
        layers += each.ends_layer
        if layers == next_cut or end == len(launches):
            yield launches[start:end]
            start, next_cut = end, next_cut * tuning.CHUNK_GROWTH
