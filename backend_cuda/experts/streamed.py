"""``mx.gather_qmm`` on weights that stream.

The model keeps its own arrays, which are lazy and stay unevaluated. A product knows them by their identity, so a model
that replaces one simply stops streaming it.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from backend_cuda.experts.store import Store
from backend_cuda.ops import matmul
from backend_cuda.ops.product import Operands
from backend_cuda.runtime import backend, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming

WAVE_BYTES = 32 << 20
"""The most of one projection's experts that a long prompt has on the GPU in one piece. Three are in flight."""


@dataclass(frozen=True)
class Projection:
    """Where the codes, scales and perhaps biases of one product are kept."""

    store: Store
    layer: int
    parts: range


_known: dict[int, tuple[Projection, int]] = {}
_latest: weakref.WeakKeyDictionary[Store, tuple[int, mx.array]] = weakref.WeakKeyDictionary()


def register(arrays: Sequence[mx.array], projection: Projection) -> None:
    """Stream these arrays for as long as they live."""
    for part, array in zip(projection.parts, arrays, strict=True):
        _known[id(array)] = projection, part
        weakref.finalize(array, _known.pop, id(array), None)


def forget(array: mx.array) -> None:
    """Stop streaming an array that is written in place."""
    _known.pop(id(array), None)


def find(w: mx.array, scales: Any = None, biases: Any = None) -> Projection | None:
    """Return the projection that the arrays make up, if they stream."""
    if (found := _known.get(id(w))) is None:
        return None
    projection, given = found[0], [_known.get(id(each)) for each in (w, scales, biases) if each is not None]
    return projection if given == [(projection, part) for part in projection.parts] else None


def eval(*trees: Any) -> None:
    """Evaluate as ``mx.eval`` does, except that ``mx.eval(model.parameters())`` leaves streaming experts alone."""
    if _known:
        trees = tuple(leaf for _, leaf in tree_flatten(trees) if id(leaf) not in _known)
    stock.eval(*trees)


@wraps(matmul.gather_qmm)
def gather_qmm(x: mx.array, w: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
    return (_streaming if id(w) in _known else matmul.gather_qmm)(x, w, *args, **kwargs)


def _streaming(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    stream: Stream = None,
) -> mx.array:
    operands = Operands(x, w, scales, biases, lhs_indices, rhs_indices, global_scale)
    options, projection = (transpose, group_size, bits, mode), find(w, scales, biases)
    if projection is None or rhs_indices is None or stream is not None or x.ndim < 2 or not x.size * rhs_indices.size:
        return matmul.multiply(operands, options, stream, sorted_indices)
    if transforming():
        cause = "experts that stream cannot run inside mx.grad, mx.compile or another transformation"
        raise backend.BackendError(str(backend.active), cause, "give the model enough GPU memory to hold them all")
    store, batch = (
        projection.store,
        mx.broadcast_shapes(x.shape[:-2] if lhs_indices is None else lhs_indices.shape, rhs_indices.shape),
    )
    items, wave = prod(batch), min(max(WAVE_BYTES * len(w) // w.nbytes, 1), store.host.slots)

    def multiply(experts: mx.array, fetched: bool, lhs: mx.array | None, rhs: mx.array, *beside: mx.array) -> mx.array:
        w_part, scales_part, biases_part = [
            *store.gather(projection.layer, projection.parts, experts, fetched, beside),
            None,
        ][:3]
        own_scale = global_scale if global_scale is None else global_scale[mx.minimum(experts, len(w) - 1)]
        return matmul.multiply(
            (x, w_part, scales_part, biases_part, lhs, rhs, own_scale), options, None, planned_for=(items, len(w))
        )

    if rhs_indices.size <= wave:
        experts, fetched = rhs_indices.astype(mx.uint32).flatten(), rhs_indices.size <= store.most_fetched
        layer, routes = _latest.get(store, (None, None))
        if fetched and (layer != projection.layer or routes is not rhs_indices):  # Projections share their routes.
            store.fetch(projection.layer, experts)
            _latest[store] = projection.layer, rhs_indices
        places = mx.arange(experts.size, dtype=mx.uint32).reshape(rhs_indices.shape)
        return multiply(experts, fetched, lhs_indices, places)

    left = np.arange(prod(x.shape[:-2])).reshape(x.shape[:-2]) if lhs_indices is None else _on_host(lhs_indices)
    lhs, rhs = (np.broadcast_to(each, batch).ravel() for each in (left, _on_host(rhs_indices).clip(max=len(w) - 1)))
    return _in_waves(projection, lhs, rhs, wave, multiply).reshape(*batch, x.shape[-2], -1)


def _on_host(indices: mx.array) -> np.ndarray:
    mx.eval(own := mx.contiguous(indices.astype(mx.uint32)))  # Reading a view would move all that it is a view of.
    return np.array(own)


def _in_waves(
    projection: Projection, lhs: np.ndarray, rhs: np.ndarray, wave: int, multiply: Callable[..., mx.array]
) -> mx.array:
    """Multiply by ``wave`` of the routed experts at a time. Each wave is copied while the one before it computes."""
    order, counts = np.argsort(rhs.astype(np.min_scalar_type(rhs.max())), kind="stable"), np.bincount(rhs)
    used = np.flatnonzero(counts)
    projection.store.expect(projection.layer, used.tolist())
    columns = np.zeros((4, len(rhs)), np.uint32)
    columns[0], columns[1] = lhs[order], np.repeat(np.arange(len(used)) % wave, counts[used])
    columns[2, order], columns[3, : len(used)] = np.arange(len(rhs)), used
    table, starts = mx.array(columns), [0, *np.cumsum(counts[used]).tolist()]
    outputs: list[mx.array] = []
    for first in range(0, len(used), wave):
        end = min(first + wave, len(used))
        rows = slice(starts[first], starts[end])
        outputs.append(multiply(table[3, first:end], False, table[0, rows], table[1, rows], *outputs[-1:]))
        mx.eval(outputs[-3:-2])  # Queued work keeps its buffers.
    return mx.concatenate(outputs)[table[2]]
