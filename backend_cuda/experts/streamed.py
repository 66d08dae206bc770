"""``mx.gather_qmm`` on weights that stream.

The model keeps its own arrays, which are lazy and stay unevaluated. A product knows them by their identity, so a model
that replaces one simply stops streaming it.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import wraps
from math import prod
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from backend_cuda.experts import routes
from backend_cuda.experts.store import Projection
from backend_cuda.ops import matmul
from backend_cuda.ops.product import Operands
from backend_cuda.runtime import backend, stock
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.tracing import transforming


class _Latest(threading.local):
    """The routes of this thread's last product. The layer's other projections will have the same."""

    indices: mx.array | None = None
    key: Any = None
    followed: routes.Few | routes.Waves


_known: dict[int, tuple[Projection, int]] = {}
_latest = _Latest()


def register(arrays: Sequence[mx.array], projection: Projection) -> None:
    """Stream these arrays for as long as they live."""
    for part, array in zip(projection.parts, arrays, strict=True):
        _known[id(array)] = projection, part
        weakref.finalize(array, _known.pop, id(array), None)


def forget(array: mx.array) -> None:
    """Note that an array is written in place."""
    if _latest.indices is array:
        _latest.indices = None
    _known.pop(id(array), None)


def find(w: mx.array, scales: Any = None, biases: Any = None) -> Projection | None:
    """Return the projection that the arrays make up, if they stream."""
    if (found := _known.get(id(w))) is None:
        return None
    projection, given = found[0], [_known.get(id(each)) for each in (w, scales, biases) if each is not None]
    return projection if given == [(projection, part) for part in projection.parts] else None


def any_streams(tree: Any) -> bool:
    return bool(_known) and any(id(leaf) in _known for _, leaf in tree_flatten(tree))


def on_host(leaf: Any) -> Any:
    """Return a passing copy in RAM of an array that streams. Evaluating it would put it on the GPU for good."""
    if (found := _known.get(id(leaf))) is None:
        return leaf
    (store, layer, _), part = found
    rows = store.host.copy(store.keys(layer, range(store.experts)), part)
    return mx.array(rows.reshape(*leaf.shape[:-1], -1)).view(leaf.dtype, stream=mx.cpu)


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
    batch = mx.broadcast_shapes(x.shape[:-2] if lhs_indices is None else lhs_indices.shape, rhs_indices.shape)

    def multiply(parts: Sequence[mx.array], experts: mx.array, lhs: mx.array | None, rhs: mx.array) -> mx.array:
        own_scale = global_scale if global_scale is None else global_scale[mx.minimum(experts, len(w) - 1)]
        operands = (x, *[*parts, None][:3], lhs, rhs, own_scale)
        return matmul.multiply(operands, options, None, planned_for=(prod(batch), len(w)))

    key = weakref.ref(projection.store), projection.layer, batch
    if _latest.indices is not rhs_indices or _latest.key != key:
        followed = routes.follow(projection, mx.broadcast_to(rhs_indices, batch))
        _latest.indices, _latest.key, _latest.followed = rhs_indices, key, followed
    return _latest.followed(projection, multiply, x, lhs_indices)
