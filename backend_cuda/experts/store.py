"""The three tiers behind layers whose experts are alike: a pool of slots on the GPU, host memory, and the files."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from backend_cuda.experts.files import Span
from backend_cuda.experts.host import HostTier
from backend_cuda.ops.rows import copy_rows
from backend_cuda.runtime import counters, device, memory
from backend_cuda.runtime.launch import Shape, ceil_div, kernel
from backend_cuda.runtime.turns import turn
from backend_cuda.tuning.experts import COPYING_BLOCKS

MAX_FETCHED = 128
"""Half the ``WINDOW`` of ``kernels/experts.cuh``."""

_LEDGER_BYTES = 32


class Part(NamedTuple):
    """One stacked tensor of a layer."""

    shape: Shape
    dtype: mx.Dtype
    spans: Sequence[Span]


class Projection(NamedTuple):
    """Where the codes, scales and perhaps biases of one product are kept."""

    store: "Store"
    layer: int
    parts: range


class Store:
    """Expert ``e`` of ``layers[i]`` has the key ``i * experts + e``. The ``cpu`` backend has no pool."""

    def __init__(self, layers: Sequence[Sequence[Part]], slots: int, host_slots: int) -> None:
        self.parts, self.experts, self._gpu = layers[0], layers[0][0].shape[0], device.target()
        spans = [expert for layer in layers for expert in zip(*(part.spans for part in layer), strict=True)]
        self._expert_bytes = sum(sizes := [span.size for span in spans[0]])
        self.host = HostTier(spans, host_slots, memory.pinned if self._gpu else partial(np.empty, dtype=np.uint8))
        self.slots = slots if self._gpu else 0
        self.most_fetched = min(self.slots // 2, MAX_FETCHED)
        """The most experts that one call may bring into the pool."""
        if not self._gpu:
            return
        tables = [0, *accumulate([_LEDGER_BYTES, 4 * len(spans), 4 * slots, 4 * slots])]
        starts, head = [0, *accumulate(sizes)], ceil_div(tables[-1], 256) * 256
        self._memory = memory.OnGpu(head + slots * self._expert_bytes, zeroed=head)
        self.pool = [self._memory.address + head + slots * start for start in starts[:-1]]
        """The address of each part's stack."""
        rows = zip(self.pool, self.host.parts, sizes, strict=True)
        parts = [len(sizes), *(word for at, host, size in rows for word in (at, host.ctypes.data, size // 16))]
        shared = [*(self._memory.address + at for at in tables[:-1]), self.host.homes.ctypes.data, slots]
        words = ([*shared, i * self.experts, self.experts, *parts] for i in range(len(layers)))
        self.layers = [copy_rows(mx.array(np.array(each, np.uint64)), self._gpu) for each in words]
        """What ``kernels/experts.cuh`` calls a ``Layer``."""
        mx.eval(self.layers)
        self._counted = [0, 0, 0]
        counters.collectors.add(self)

    def keys(self, layer: int, experts: Sequence[int]) -> list[int]:
        return [layer * self.experts + min(expert, self.experts - 1) for expert in experts]

    def expect(self, layer: int, experts: Sequence[int]) -> None:
        """Start reading from disk the experts that the layer will need next."""
        with turn():
            self.host.expect(self.keys(layer, experts), range(layer * self.experts, (layer + 1) * self.experts))

    def fetch(self, layer: int, experts: mx.array) -> None:
        """Bring at most ``most_fetched`` experts into the pool."""
        with turn() as results:
            tickets = self._launch(0, layer, experts, (1,), 32, experts.shape, mx.uint32)
            results.append(self._launch(1, layer, tickets, (COPYING_BLOCKS,), 256, (4,), mx.uint32))

    def gather(
        self, layer: int, parts: range, experts: mx.array, fetched: bool, beside: Sequence[mx.array] = ()
    ) -> list[mx.array]:
        """Return copies of some parts of at most ``host.slots`` experts, from wherever they are.

        The arrays ``beside`` are queued in the same CUDA graph, so that they are computed during the copy.
        """
        with turn() as results:
            if not self.host.is_complete:
                # Reading the array itself would move it to the host, and every kernel would then fault on it.
                self.host.require(self.keys(layer, mx.maximum(experts, experts).tolist()))
            results += (*(self._gather(layer, part, experts, counted=not fetched) for part in parts), *beside)
            if not self.host.is_complete:
                mx.eval(results)  # The next read may reuse these slots on the host.
        return results[: len(parts)]

    def _gather(self, layer: int, part: int, experts: mx.array, counted: bool) -> mx.array:
        shape, dtype = (len(experts), *self.parts[part].shape[1:]), self.parts[part].dtype
        if not self._gpu:
            rows = self.host.parts[part][self.host.homes[self.keys(layer, experts.tolist())]]
            return mx.array(rows).view(dtype).reshape(shape)
        blocks = ceil_div(2 * COPYING_BLOCKS, len(experts)), len(experts)
        return self._launch(2, layer, experts, blocks, 256, shape, dtype, part, int(counted))

    def _launch(
        self, stage: int, layer: int, numbers: mx.array, blocks: Shape, threads: int, shape: Shape, dtype: mx.Dtype,
        part: int = 0, counted: int = 0,
    ) -> mx.array:  # fmt: skip
        code, scalars = kernel("experts", self._gpu, STAGE=stage), [len(numbers), part, counted]
        return code([self.layers[layer], numbers], [shape], [dtype], scalars, blocks=blocks, threads=threads)[0]

    def collect(self) -> None:
        """Add what the GPU has counted to ``stats()``."""
        hits, misses, stalled = now = self._memory.head(3)
        before, self._counted = self._counted, now
        counters.count("experts", "gpu hits", hits - before[0])
        counters.count("experts", "gpu misses", misses - before[1])
        counters.count("experts", "host bytes", (misses - before[1]) * self._expert_bytes)
        counters.count("experts", "host stall us", stalled // 1000 - before[2] // 1000)
