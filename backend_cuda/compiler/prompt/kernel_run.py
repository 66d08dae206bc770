"""Kernels that follow each other in a prompt, with no eager launch between them."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.prompt.launches import Bound, Launch
from backend_cuda.runtime import mlx_stream
from backend_cuda.runtime.addresses import Addresses
from backend_cuda.runtime.direct import LaunchList
from backend_cuda.runtime.launch import Call, Placeholder, Shape
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning.prompt import MAX_LAUNCH_LISTS


@dataclass
class Bucket:
    """What the runs of one call share."""

    max_tokens: int
    bound: Mapping[Any, Bound]
    """By op."""
    scratch: mx.array | None = None


class LazyRun:
    """Each kernel is a node of MLX's graph."""

    def __init__(self, launches: Sequence[Launch], outputs: Sequence[int], weights: Mapping[int, mx.array]) -> None:
        self._launches, self.outputs = launches, outputs
        made = {slot for each in launches for slot in each.outputs}
        read = dict.fromkeys(slot for each in launches for slot in each.inputs if slot not in made)
        self.inputs = [slot for slot in read if slot not in weights]
        self._weights = {slot: weights[slot] for slot in read if slot in weights}

    def __call__(self, arrays: Sequence[mx.array], bucket: Bucket) -> Sequence[mx.array]:
        return self._run(self._weights | dict(zip(self.inputs, arrays, strict=True)), bucket)

    def _run(self, values: dict[int, Any], bucket: Bucket) -> list[Any]:
        for op, inputs, outputs, *_ in self._launches:
            values.update(zip(outputs, bucket.bound[op].run([values[slot] for slot in inputs]), strict=True))
        return [values[slot] for slot in self.outputs]


class _Recorded(NamedTuple):
    launch: LaunchList
    shapes: list[Shape]
    dtypes: list[mx.Dtype]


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
        self._is_buffer = [slot in buffers for slot in self.inputs]
        self._addresses = Addresses(list(self._weights.values()), gpu)
        self._recorded: dict[tuple[int, ...], _Recorded] = {}
        """By the bucket and the KV buffers' capacities."""

    def __del__(self) -> None:
        """MLX does not know that the last run reads the weights, and might free them."""
        if self._last is not None and mx:
            mx.eval(self._last)

    def __call__(self, arrays: Sequence[mx.array], bucket: Bucket) -> Sequence[mx.array]:
        pairs = list(zip(arrays, self._is_buffer, strict=True))
        key = bucket.max_tokens, *(x.shape[2] for x, is_buffer in pairs if is_buffer)
        if (recorded := self._recorded.get(key)) is None:
            if len(self._recorded) >= MAX_LAUNCH_LISTS:
                self._recorded.clear()
            recorded = self._recorded[key] = self._record(arrays, bucket)
        launch, shapes, dtypes = recorded
        if not self._addresses.hold():
            self._addresses = Addresses(self._addresses.arrays, self._gpu)
        inputs = [x if is_buffer else mx.contiguous(x) for x, is_buffer in pairs]
        if bucket.scratch is None or bucket.scratch.nbytes < launch.scratch_bytes:
            bucket.scratch = mlx_stream.uninitialized(launch.scratch_bytes, self._gpu)
        with mlx_stream.borrowed([bucket.scratch, *inputs], shapes, dtypes, self._gpu) as loan:
            scratch, *others = loan.addresses
            launch(loan.stream, [*others, *self._addresses.values, scratch])
        *outputs, self._last = loan.outputs
        return outputs

    def _record(self, arrays: Sequence[mx.array], bucket: Bucket) -> _Recorded:
        calls: list[Call] = []
        inputs = [Placeholder(x.shape, x.dtype, calls) for x in arrays]
        weights = [Placeholder(x.shape, x.dtype, calls) for x in self._weights.values()]
        outputs = self._run(dict(zip((*self.inputs, *self._weights), (*inputs, *weights), strict=True)), bucket)
        launch = LaunchList(calls, [*inputs, *outputs, *weights])
        return _Recorded(launch, [x.shape for x in outputs], [x.dtype for x in outputs])
