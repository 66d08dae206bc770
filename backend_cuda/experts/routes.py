"""Products with streaming experts, op by op. A layer's projections share their routes, and so the work on them."""

from collections.abc import Callable, Sequence
from math import prod

import mlx.core as mx
import numpy as np

from backend_cuda.experts.store import Projection
from backend_cuda.tuning.experts import WAVE_BYTES

Multiply = Callable[[Sequence[mx.array], mx.array, mx.array | None, mx.array], mx.array]
"""Takes a stack's parts, the numbers of its experts, and the indices of x and of that stack."""


def follow(projection: Projection, routes: mx.array) -> "Few | Waves":
    """Return what serves ``routes``, for this projection and the others of its layer."""
    store = projection.store
    wave = min(max(WAVE_BYTES // max(part.spans[0].size for part in store.parts), 1), store.host.slots)
    return Few(projection, routes) if routes.size <= wave else Waves(projection, routes, wave)


class Few:
    """Copies of all the routed experts at once. The host does not wait unless it must read them from disk."""

    def __init__(self, projection: Projection, routes: mx.array) -> None:
        store, layer, _ = projection
        self._experts, fetched = routes.astype(mx.uint32).flatten(), routes.size <= store.most_fetched
        if fetched:
            store.fetch(layer, self._experts)
        self._parts = store.gather(layer, range(len(store.parts)), self._experts, fetched)
        self._places = mx.arange(routes.size, dtype=mx.uint32).reshape(routes.shape)

    def __call__(self, projection: Projection, multiply: Multiply, x: mx.array, lhs: mx.array | None) -> mx.array:
        return multiply([self._parts[part] for part in projection.parts], self._experts, lhs, self._places)


class Waves:
    """``wave`` of the routed experts at a time. Each wave is copied while the one before it computes."""

    def __init__(self, projection: Projection, routes: mx.array, wave: int) -> None:
        store, layer, _ = projection
        mx.eval(own := mx.minimum(routes.astype(mx.uint32), store.experts - 1))  # A view's whole base would be read.
        experts = np.array(own).ravel().astype(np.min_scalar_type(store.experts))  # Short integers sort by radix.
        order, counts = np.argsort(experts, kind="stable"), np.bincount(experts)
        used = np.flatnonzero(counts)
        store.expect(layer, used.tolist())
        table = np.zeros((4, experts.size), np.uint32)
        table[0], table[1] = order, np.repeat(np.arange(len(used)) % wave, counts[used])
        table[2, order], table[3, : len(used)] = np.arange(experts.size), used
        self._order, self._places, self._back, self._used = (row.squeeze(0) for row in mx.split(mx.array(table), 4))
        self._shape, self._wave, self._starts = routes.shape, wave, [0, *np.cumsum(counts[used]).tolist()]

    def __call__(self, projection: Projection, multiply: Multiply, x: mx.array, lhs: mx.array | None) -> mx.array:
        lhs = mx.arange(prod(x.shape[:-2]), dtype=mx.uint32).reshape(x.shape[:-2]) if lhs is None else lhs
        lhs = mx.broadcast_to(lhs, self._shape).flatten()[self._order]
        count, outputs = len(self._starts) - 1, list[mx.array]()
        for first in range(0, count, self._wave):
            end = min(first + self._wave, count)
            experts, rows = self._used[first:end], slice(self._starts[first], self._starts[end])
            parts = projection.store.gather(projection.layer, projection.parts, experts, False, outputs[-1:])
            outputs.append(multiply(parts, experts, lhs[rows], self._places[rows]))
            mx.eval(outputs[-3:-2])  # Queued work keeps its buffers.
        return mx.concatenate(outputs)[self._back].reshape(*self._shape, x.shape[-2], -1)
