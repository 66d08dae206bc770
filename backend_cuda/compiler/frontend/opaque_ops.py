"""What MLX's big ops mean during a trace.

The quantized ops, attention and the delta rule stay whole: each leaves a tagged ``Depends`` in MLX's graph. Norms and
RoPE are spelled out in float32, so that the graph is the same on every device.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import prod
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import numpy as np

from backend_cuda.compiler import streaming
from backend_cuda.compiler.frontend import buffer_protocol, indexing, kv_axis, latent, token_axis
from backend_cuda.compiler.frontend.integers import TracedInt
from backend_cuda.compiler.ir.builder import resized
from backend_cuda.compiler.ir.graph import MAX_TOKENS, Op, Unsupported
from backend_cuda.ops import gated_delta
from backend_cuda.ops.formats import NVFP4_RANGE, Format, cast, format_of
from backend_cuda.runtime import stock
from backend_cuda.runtime.replacement import Replacement, replacing
from backend_cuda.runtime.tracing import record_of

_stock_arange, _stock_concatenate = mx.arange, mx.concatenate

LOCK = threading.RLock()
"""Held while MLX's functions are swapped."""

Tag = tuple[Op, dict[str, Any]]


class _Recording(threading.local):
    marker: mx.array | None = None
    tags: list[Tag]
    fetcher: streaming.Fetcher
    expansions: latent.Expansions
    appenders: dict[int, tuple[mx.array, Callable[[mx.array, int], mx.array]]]


_recording = _Recording()
_stock_depends, _stock_zeros_like = mx.depends, mx.zeros_like


@contextmanager
def recording(marker: mx.array, tags: list[Tag]) -> Iterator[None]:
    """Swap the functions in, for this thread alone.

    A placeholder is ``Depends(zeros, marker, index into tags, *operands)``. The marker is a traced input, so a
    placeholder cannot be evaluated.
    """
    with LOCK, buffer_protocol.raising(), ExitStack() as stack:
        functions = [(o, name, _either(new, getattr(o, name))) for o, name, new in swaps() if _is_genuine(o, name)]
        functions += [(owner, name, replacing(old := getattr(owner, name), wrap(old))) for owner, name, wrap in wraps()]
        for owner, name, new in (*functions, *((mx.array, *item) for item in kv_axis.HIDING.items())):
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, new)
        _recording.marker, _recording.tags = marker, tags
        _recording.fetcher = streaming.source.new_fetcher(_emit)
        _recording.expansions = latent.Expansions()
        _recording.appenders = {}
        stack.callback(vars(_recording).clear)
        stack.callback(kv_axis.forget_lengths)
        yield


def is_recording() -> bool:
    return _recording.marker is not None


def _is_genuine(owner: Any, name: str) -> bool:
    """A function that the user has replaced may mean something else, so it is traced as it is."""
    function = getattr(owner, name)
    while type(function) is Replacement:
        function = function.original
    if isinstance(function, FunctionType):
        return function.__globals__["__name__"].startswith(("backend_cuda.", "edge0_cuda_shims.", owner.__name__))
    return type(function) is type(mx.add) and function.__name__ == name


def _either(placeholder: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_recording():
            return original(*args, **kwargs)
        kwargs.pop("stream", None)
        return placeholder(*args, **kwargs)

    return replacing(original, function)


def swaps() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield mx, "quantized_matmul", _quantized_matmul
    yield mx, "gather_qmm", _gather_qmm
    yield mx, "dequantize", _dequantize
    yield mx, "arange", _arange
    yield mx, "concatenate", _concatenate
    yield mx, "concat", _concatenate
    yield mx, "contiguous", lambda x, *_, **__: mx.stop_gradient(x)
    yield mx, "depends", _depends
    yield mx, "zeros_like", _zeros_like
    yield mx.fast, "rms_norm", _rms_norm
    yield mx.fast, "layer_norm", _layer_norm
    yield mx.fast, "rope", _rope
    yield mx.fast, "scaled_dot_product_attention", _attention
    yield gated_delta, "gated_delta", _gated_delta
    for models in ("mlx_lm.models", "mlx_vlm.models", "mlx_audio.lm.models"):
        if switch_layers := sys.modules.get(f"{models}.switch_layers"):
            yield switch_layers, "_gather_sort", _unsorted


def wraps() -> Iterator[tuple[Any, str, Callable[[Callable[..., Any]], Callable[..., Any]]]]:
    """These keep their meaning, whoever has replaced them, and also take a ``TracedInt``."""
    yield mx.array, "__getitem__", indexing.with_slices
    yield mx.array, "tolist", indexing.with_empty_lists
    yield np, "arange", indexing.with_positions
    yield mx.array, "reshape", indexing.with_sizes
    for name in ("reshape", "broadcast_to", "zeros", "ones", "full"):
        yield mx, name, indexing.with_sizes


def _emit(op: Op, operands: Sequence[mx.array | None], shape: Sequence[int], dtype: mx.Dtype, **attrs: Any) -> mx.array:
    _recording.tags.append((op, attrs))
    head = [_recording.marker, mx.array(len(_recording.tags) - 1)]
    return mx.depends(mx.broadcast_to(mx.array(0, dtype), shape), head + [x for x in operands if x is not None])


class HiddenKeys:
    """Stands for ``cache.keys`` or ``values``, which models tie to other work with ``mx.depends``.

    A program does all its work in any case.
    """

    def __getattr__(self, _: Any) -> NoReturn:
        raise Unsupported("the model reads a cache's 'keys'")

    __getitem__ = __getattr__


class ZerosLike(NamedTuple):
    """Stands for ``mx.zeros_like(cache.keys)``, which a model that has no use for a cache's values puts there."""

    keys: HiddenKeys


def _zeros_like(a: Any, *args: Any, **kwargs: Any) -> Any:
    is_hidden = type(a) is HiddenKeys and not (args or kwargs)
    return ZerosLike(a) if is_hidden else _stock_zeros_like(a, *args, **kwargs)


def _depends(inputs: Any, dependencies: Any) -> Any:
    return inputs if type(inputs) is HiddenKeys else _stock_depends(inputs, dependencies)


def cache_write(buffer: mx.array, row: mx.array, position: mx.array, sequences: mx.array, size: int) -> mx.array:
    """``size`` stands for the rows in use afterwards."""
    operands = (buffer, row.astype(buffer.dtype), position, sequences)
    return _emit(Op.CACHE_WRITE, operands, resized(kv_axis.true_shape(buffer), 2, size), buffer.dtype)


def on_append(array: mx.array, append: Callable[[mx.array, int], mx.array]) -> None:
    """Have ``mx.concatenate([array, rows], axis)`` give ``append(rows, axis)``."""
    _recording.appenders[record_of(array)] = array.__copy__(), append  # The copy keeps the record its own.


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> mx.array:
    is_pair = len(arrays) == 2 and all(isinstance(each, mx.array) for each in arrays)
    if is_pair and axis is not None and (found := _recording.appenders.get(record_of(arrays[0]))):
        return found[1](arrays[1], axis % arrays[0].ndim)
    return _stock_concatenate(arrays, axis)


def kv_append(rows: mx.array, position: mx.array, length: int, slot: int) -> mx.array:
    batch, heads, _, width = rows.shape
    return _emit(Op.KV_APPEND, (rows, position), (batch, heads, length, width), rows.dtype, slot=slot)


def causal_mask(position: mx.array, length: int, window: int | None) -> mx.array:
    return _emit(Op.CAUSAL_MASK, (position,), (token_axis.TOKENS, length), mx.bool_, window=window)


def _whole_product(name: str, out: mx.array, arguments: Sequence[Any]) -> mx.array:
    """In a prompt, a product for each head or along a cache runs as it does op by op."""
    from backend_cuda.compiler.frontend import calls

    def product(*values: Any) -> mx.array:
        return getattr(mx, name)(*values)

    return calls.call_with(name, product, arguments, [calls.spec_of(out)], any_length=True)[0]


def _stored(format: Format, operands: Sequence[Any], stacked: bool) -> list[mx.array]:
    """Return packed weights, scales and biases as evaluated matrices, or stacks of them."""
    w, scales, biases = operands
    arrays = [w, scales] if biases is None else [w, cast(scales, format.scale_dtype), cast(biases, format.scale_dtype)]
    if stacked and w.ndim != 3:
        arrays = [each.reshape(-1, *each.shape[-2:]) for each in arrays]
    try:
        mx.eval(arrays)
    except ValueError:
        raise Unsupported("a quantized product whose weights change at each step") from None
    return arrays


def _quantized_matmul(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
) -> mx.array:
    arguments = (x, w, scales, biases, transpose, group_size, bits, mode)
    if token_axis.is_tracing() and (w.ndim > 2 or not transpose):
        return _whole_product("quantized_matmul", stock.quantized_matmul(*arguments), arguments)
    if not token_axis.is_tracing() and any(size in kv_axis.SIZES for size in kv_axis.true_shape(x)):
        product = _whole_product("quantized_matmul", stock.quantized_matmul(*arguments), arguments)
        return _recording.expansions.note(product, arguments)
    if w.ndim > 2:
        return _gather_qmm(x, w, scales, biases, None, None, transpose, group_size, bits, mode)
    flat, batch = x.reshape(-1, x.shape[-1]), kv_axis.true_shape(x)[:-1]
    if not transpose:
        return _gather_qmm(flat, w, scales, biases, None, None, False, group_size, bits, mode).reshape(*batch, -1)
    out = stock.quantized_matmul(flat, w, scales, biases, True, group_size, bits, mode)
    format = format_of("quantized_matmul", w, scales, biases, group_size, bits, mode)
    operands = (flat, *_stored(format, (w, scales, biases), stacked=False))
    return _emit(Op.QMM, operands, out.shape, out.dtype, format=format).reshape(*batch, -1)


def _gather_qmm(
    x: mx.array,
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    sorted_indices: bool = False,
) -> mx.array:
    out = stock.gather_qmm(x, w, scales, biases, lhs_indices, rhs_indices, transpose, group_size, bits, mode)
    format = format_of("gather_qmm", w, scales, biases, group_size, bits, mode)
    batch, matrix, count = out.shape[:-2], x.shape[-2:], prod(w.shape[:-2])
    if lhs_indices is not None:
        x = x.reshape(-1, *matrix)[lhs_indices]
    x = mx.broadcast_to(x, batch + matrix).reshape(-1, *matrix)
    rhs = mx.arange(count).reshape(w.shape[:-2]) if rhs_indices is None else rhs_indices.astype(mx.uint32)
    rhs = mx.broadcast_to(rhs, batch).reshape(-1)
    dtype = out.dtype if global_scale is None else mx.float32

    def emit_product(operands: Sequence[mx.array]) -> mx.array:
        shape = (len(x), *out.shape[-2:])
        return _emit(Op.GATHER_QMM, (x, *operands), shape, dtype, format=format, transpose=bool(transpose))

    y = _recording.fetcher(streaming.RoutedProduct(x, (w, scales, biases), rhs_indices, rhs, transpose), emit_product)
    if y is None:
        y = emit_product((rhs, *_stored(format, (w, scales, biases), stacked=True)))
    if global_scale is not None:
        y = y * (global_scale.reshape(-1, 1, 1)[rhs] / NVFP4_RANGE)
    return y.astype(out.dtype).reshape(out.shape)


def _unsorted(x: mx.array, indices: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """mlx-lm sorts rows by expert only to help Metal's kernel."""
    return mx.repeat(x.flatten(0, -3), indices.shape[-1], axis=0), indices.flatten(), mx.arange(indices.size)


def _dequantize(
    w: mx.array,
    scales: mx.array,
    biases: mx.array | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    if global_scale is not None:
        raise Unsupported("dequantize with a global scale")
    out = stock.dequantize(w, scales, biases, group_size, bits, mode, dtype=dtype)
    format = format_of("dequantize", w, scales, biases, group_size, bits, mode)
    operands = (w, cast(scales, format.scale_dtype), cast(biases, format.scale_dtype))
    return _emit(Op.DEQUANTIZE, operands, kv_axis.true_shape(out), out.dtype, format=format)


def _arange(*args: Any, **kwargs: Any) -> mx.array:
    """Unlike MLX's other functions, it takes no subclass of ``int``."""
    if TracedInt in map(type, args):
        return indexing.arange(*args, **kwargs)
    counted = [type(x) is token_axis.Length for x in args]
    values = _stock_arange(*(x.traced if own else x for x, own in zip(args, counted, strict=True)), **kwargs)
    if any(counted) and values.size > token_axis.MAX_EXTRA and not token_axis.parse(values.size):
        raise Unsupported("a range that has a part of the tokens")
    return values


def _promoted(*arrays: mx.array | None) -> mx.Dtype:
    dtypes = {each.dtype for each in arrays if each is not None}
    return dtypes.pop() if len(dtypes) == 1 else mx.stack([mx.array(0, dtype) for dtype in dtypes]).dtype


def _scaled(x: mx.array, normal: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    """Finish a norm, rounding before the weight is applied, as MLX does."""
    dtype = _promoted(x, weight, bias)
    normal = (normal * mx.rsqrt(mx.square(normal).sum(-1, keepdims=True) * (1 / x.shape[-1]) + eps)).astype(dtype)
    normal = normal if weight is None else normal * weight
    return normal if bias is None else normal + bias


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    return _scaled(x, x.astype(mx.float32), weight, None, eps)


def _layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    wide = x.astype(mx.float32)
    return _scaled(x, wide - wide.sum(-1, keepdims=True) * (1 / x.shape[-1]), weight, bias, eps)


@cache
def _frequencies(half: int, base: float) -> mx.array:
    return mx.array((base ** (-np.arange(half) / half)).astype(np.float32))


def _rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array:
    offset = offset if isinstance(offset, mx.array) else mx.array(offset)
    positions = offset.astype(mx.float32).reshape(-1, *[1] * (a.ndim - 1))
    if a.shape[-2] > 1:
        positions = positions + mx.arange(a.shape[-2], dtype=mx.float32)[:, None]
    positions = positions if scale == 1 else positions * scale
    angles = positions * (_frequencies(dims // 2, base) if freqs is None else 1 / freqs.astype(mx.float32))
    cos, sin, x = mx.cos(angles), mx.sin(angles), a.astype(mx.float32)
    x1, x2 = (x[..., 0:dims:2], x[..., 1:dims:2]) if traditional else (x[..., : dims // 2], x[..., dims // 2 : dims])
    parts = [x1 * cos - x2 * sin, x1 * sin + x2 * cos]
    if traditional:
        parts = [mx.stack(parts, axis=-1).flatten(-2)]
    return mx.concatenate([*parts, x[..., dims:]], axis=-1).astype(a.dtype)


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: mx.array | None = None
) -> mx.array:
    attend = partial(_attention, scale=scale, mask=mask, sinks=sinks)
    if (absorbed := _recording.expansions.absorbed(attend, q, k, v)) is not None:
        return absorbed
    (batch, heads, queries, _), keys, dtype = q.shape, kv_axis.true_shape(k)[2], _promoted(q, k, v)
    causal = isinstance(mask, str) and queries > 1
    if (causal and queries > keys) if token_axis.is_tracing() else queries > min(MAX_TOKENS, keys):
        raise Unsupported("attention with many queries")
    if isinstance(mask, mx.array):
        mask = mx.broadcast_to(mask if mask.dtype == mx.bool_ else mask.astype(dtype), (batch, heads, queries, keys))
    else:
        mask = None
    operands = (q.astype(dtype), k.astype(dtype), v.astype(dtype), mx.array(keys), mask, cast(sinks, dtype))
    attrs = {"scale": float(scale), "masked": mask is not None, "sinks": sinks is not None, "causal": causal}
    return _emit(Op.ATTENTION, operands, (batch, heads, queries, v.shape[3]), dtype, **attrs)


def _gated_delta(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array, mask: mx.array | None = None
) -> tuple[mx.array, mx.array]:
    (batch, tokens, heads, dv), dk = v.shape, q.shape[3]
    if tokens == token_axis.TOKENS and mask is None:
        return _delta_scan(q, k, v, g, beta, state)
    if tokens != 1:
        raise Unsupported("the delta rule over several tokens")
    q, k = (mx.repeat(each.squeeze(1), heads // each.shape[2], axis=1) for each in (q, k))
    g, beta = (g if g.ndim == 4 else g[..., None]).squeeze(1), beta.squeeze(1)
    if mask is not None:  # With no decay and no write, the state stays as it is.
        mask = mx.broadcast_to(mask.astype(mx.bool_), (batch, 1))
        g, beta = mx.where(mask[..., None], g, 1), mx.where(mask, beta, 0)
    shape = (batch, heads, dv, dk)
    operands = (q, k, v.squeeze(1), mx.broadcast_to(g, q.shape), mx.broadcast_to(beta, shape[:2]))
    dtype = state.dtype if state.dtype == q.dtype else mx.float32
    state = _emit(Op.DELTA_STATE, (*operands, mx.broadcast_to(state, shape)), shape, dtype)
    y = _emit(Op.DELTA_OUTPUT, (state,), shape[:3], q.dtype)
    return (y if mask is None else mx.where(mask[..., None], y, 0))[:, None], state


def _delta_scan(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    (batch, tokens, heads, dv), dk = v.shape, q.shape[3]
    g, beta = mx.broadcast_to(g, (batch, tokens, heads, dk)[: g.ndim]), mx.broadcast_to(beta, v.shape[:3])
    state = mx.broadcast_to(state, (batch, heads, dv, dk))
    y = _emit(Op.DELTA_SCAN, (q, k, v, g, beta, state), v.shape, q.dtype)
    return y, _emit(Op.RESULT, (y,), state.shape, state.dtype if state.dtype == q.dtype else mx.float32, index=1)
