"""Put a model's routed experts where they fit."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import mlx.core as mx

from backend_cuda.compiler import streaming
from backend_cuda.experts import budget, streamed
from backend_cuda.experts.files import CheckpointError, Span
from backend_cuda.experts.store import Part, Projection, Store
from backend_cuda.experts.traced import StreamedExperts
from backend_cuda.runtime import device, pacing
from backend_cuda.tuning.experts import MIN_SLOTS

LazyExperts = Sequence[Sequence[mx.array]]
"""The lazy codes, scales and perhaps biases of each projection that the same routes pick from."""


def can_stream(layer: LazyExperts) -> bool:
    return all(x.ndim == 3 and len(x) == len(layer[0][0]) and x.nbytes % (16 * len(x)) == 0 for x in chain(*layer))


def place(layers: Sequence[LazyExperts], dense: int, locate: Callable[[mx.array], Sequence[Span]]) -> None:
    """Stream the layers that do not fit beside ``dense`` bytes of other weights. The caller evaluates the rest.

    ``locate`` gives where each expert of an array is stored.
    """
    if not layers and budget.cap(budget.GPU_CAP) is None:
        return
    room, sizes = budget.measure(), [sum(x.nbytes for x in chain(*layer)) for layer in layers]
    kinds = [tuple((x.shape, x.dtype) for x in chain(*layer)) for layer in layers]
    expert_bytes = {kind: size // kind[0][0][0] for kind, size in zip(kinds, sizes, strict=True)}
    minimum = MIN_SLOTS * sum(expert_bytes.values())
    resident, pool, host = budget.divide(room, dense, sizes, minimum)
    weights, before = dense + sum(sizes[:resident]), None
    if device.target() and (resident < len(layers) or budget.cap(budget.GPU_CAP)):
        # Past its limit, MLX empties its cache and lets queued work finish. It overshoots, so it gets half the room.
        before = mx.set_memory_limit(mx.get_active_memory() + (weights + room.gpu - pool - host * room.shared) // 2)
    if resident == len(layers):
        return
    streaming.register(StreamedExperts())
    alike, streamed_bytes = defaultdict(list), sum(sizes[resident:])
    for kind, layer in zip(kinds[resident:], layers[resident:], strict=True):
        alike[kind].append(layer)
    print(
        f"edge0-cuda: {weights / 1e9:.1f} GB stay on the GPU."
        f" {streamed_bytes / 1e9:.1f} GB of experts stream: {pool / 1e9:.1f} GB cached on the GPU,"
        f" {host / 1e9:.1f} GB in RAM and {(streamed_bytes - host) / 1e9:.1f} GB on disk.",
        file=sys.stderr,
    )
    for kind, members in alike.items():
        experts = len(members) * kind[0][0][0]
        slots = [min(MIN_SLOTS + experts * (size - minimum) // streamed_bytes, experts) for size in (pool, host)]
        parts = [[_part(array, locate) for array in chain(*layer)] for layer in members]
        store = Store(parts, slots[0] if pool else 0, experts if host == streamed_bytes else slots[1])
        pacing.crowd(store)
        for number, layer in enumerate(members):
            for arrays, end in zip(layer, accumulate(map(len, layer)), strict=True):
                streamed.register(arrays, Projection(store, number, range(end - len(arrays), end)))
    if before:
        weakref.finalize(store, mx.set_memory_limit, before)


def _part(array: mx.array, locate: Callable[[mx.array], Sequence[Span]]) -> Part:
    spans = locate(array)
    if odd := next((span for span in spans if span.size * len(array) != array.nbytes), None):
        raise CheckpointError(f"{odd.shard.path} gives an expert of shape {array.shape[1:]} {odd.size:,} bytes.")
    return Part(array.shape, array.dtype, spans)
