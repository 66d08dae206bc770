"""``mx.gather_qmm`` on weights that stream.

The model keeps its own arrays, which are lazy and stay unevaluated. A product knows them by their identity, so a model
that replaces one simply stops streaming it.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from backend_cuda.experts import routes
from backend_cuda.experts.store import Projection
from backend_cuda.ops import matmul
from backend_cuda.runtime import backend, stock
from backend_cuda.runtime.identity import WeakIdentityMap
from backend_cuda.runtime.tracing import transforming


class _Latest(threading.local):
    """The routes of this thread's last product. The layer's other projections will have the same."""

    indices: mx.array | None = None
    key: Any = None
    followed: routes.Few | routes.Waves


_SIGNATURE = inspect.signature(matmul.gather_qmm)
_parts: WeakIdentityMap[tuple[Projection, int]] = WeakIdentityMap()
"""For each array that streams: its projection, and which part of the store it is."""
_latest = _Latest()


def register(arrays: Sequence[mx.array], projection: Projection) -> None:
    """Stream these arrays for as long as they live."""
    for part, array in zip(projection.parts, arrays, strict=True):
        _parts[array] = projection, part


def forget(array: mx.array) -> None:
    """Note that an array is written in place."""
    if _latest.indices is array:
        _latest.indices = None
    _parts.discard(array)


def find(w: mx.array, scales: Any = None, biases: Any = None) -> Projection | None:
    """Return the projection that the arrays make up, if they stream."""
    if (found := _parts.get(w)) is None:
        return None
    projection, given = found[0], [_parts.get(each) for each in (w, scales, biases) if each is not None]
    return projection if given == [(projection, part) for part in projection.parts] else None


def any_streams(tree: Any) -> bool:
    return bool(_parts) and any(leaf in _parts for _, leaf in tree_flatten(tree))


def on_host(leaf: Any) -> Any:
    """Return a passing copy in RAM of an array that streams. Evaluating it would put it on the GPU for good."""
    if (found := _parts.get(leaf)) is None:
        return leaf
    (store, layer, _), part = found
    rows = store.host.copy(store.keys(layer, range(store.experts)), part)
    return mx.array(rows.reshape(*leaf.shape[:-1], -1)).view(leaf.dtype, stream=mx.cpu)


def eval(*trees: Any) -> None:
    """Evaluate as ``mx.eval`` does, except that ``mx.eval(model.parameters())`` leaves streaming experts alone."""
    if _parts:
        trees = tuple(leaf for _, leaf in tree_flatten(trees) if leaf not in _parts)
    stock.eval(*trees)


def around(resident: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Return a ``gather_qmm`` that leaves the weights that do not stream to ``resident``."""

    def gather_qmm(x: mx.array, w: mx.array, /, *args: Any, **kwargs: Any) -> mx.array:
        if w in _parts:
            call = _SIGNATURE.bind(x, w, *args, **kwargs)
            call.apply_defaults()
            if (y := _multiply(call.arguments)) is not None:
                return y
        return resident(x, w, *args, **kwargs)

    return gather_qmm


def _multiply(arguments: Mapping[str, Any]) -> mx.array | None:
    """Return ``None`` for a call that needs the whole stack, which then loads."""
    x, w, global_scale = arguments["x"], arguments["w"], arguments["global_scale"]
    lhs_indices, rhs_indices = arguments["lhs_indices"], arguments["rhs_indices"]
    options = arguments["transpose"], arguments["group_size"], arguments["bits"], arguments["mode"]
    projection = find(w, arguments["scales"], arguments["biases"])
    if projection is None or rhs_indices is None or arguments["stream"] is not None:
        return None
    if x.ndim < 2 or not x.size * rhs_indices.size:
        return None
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
