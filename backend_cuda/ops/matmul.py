"""``mx.quantized_matmul`` and ``mx.gather_qmm``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.ops import plan
from backend_cuda.ops.autodiff import differentiable, or_zeros, without_derivative
from backend_cuda.ops.dequantize import dequantize
from backend_cuda.ops.formats import NVFP4_RANGE, cast, format_of, require_float
from backend_cuda.ops.layout import Layout, lay_out
from backend_cuda.ops.product import Operands, Product
from backend_cuda.ops.scale_gradient import scale_gradients
from backend_cuda.runtime import device, pacing, stock
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import fixed_shapes
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

Whole = tuple[int, int] | None
"""The items and matrices of a product that is made in pieces. They all take its plan, and so give the same bits."""


class _Prepared(NamedTuple):
    plain: Callable[..., mx.array]
    derivable: Callable[..., mx.array]


_CACHE_LIMIT = 4096  # Each length of prompt has new shapes.
_prepared: dict[tuple[Any, ...], _Prepared] = {}


def quantized_matmul(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    stream: Stream = None,
) -> mx.array:
    """Multiply ``x`` by the quantized matrix ``w``, as ``mx.quantized_matmul`` does."""
    return multiply((x, w, scales, biases, None, None, None), (transpose, group_size, bits, mode), stream)


def gather_qmm(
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
    """Multiply gathered matrices, as ``mx.gather_qmm`` does. An index out of range picks the last matrix."""
    operands = (x, w, scales, biases, lhs_indices, rhs_indices, global_scale)
    return multiply(operands, (transpose, group_size, bits, mode), stream, sorted_indices)


def reference(layout: Layout, operands: Operands) -> mx.array:
    """Define both ops in plain MLX: the CPU's own product, in float32, rounded once."""
    problem = layout.problem
    count("reference", "gather_qmm" if problem.gathered else "quantized_matmul")
    x, w, scales, biases, lhs, rhs, global_scale = operands
    if biases is not None:
        scales, biases = cast(scales, mx.float32), cast(biases, mx.float32)
    lhs, rhs = _clamped(layout, lhs, rhs) if problem.gathered else (None, None)
    out = stock.gather_qmm(
        x.astype(mx.float32), w, scales, biases, lhs, rhs, problem.transpose, **problem.format.keywords
    )
    if global_scale is not None:
        out = out * (global_scale.flatten()[rhs] / NVFP4_RANGE)[..., None, None]
    return out.astype(problem.out_dtype)


def multiply(
    operands: tuple[Any, ...], options: tuple[Any, ...], stream: Stream, hint: bool = False, planned_for: Whole = None
) -> mx.array:
    """Serve both ops. ``options`` are ``transpose``, ``group_size``, ``bits`` and ``mode``."""
    gpu = device.target(stream)
    if gpu is None and device.is_stock(stream):
        return _stock(Operands(*operands), options, stream, hint)
    x, w, scales, biases, lhs, rhs, global_scale = operands
    try:
        key = (
            x.shape, x.dtype, w.shape, w.dtype, scales.shape, scales.dtype,
            biases is None or (biases.shape, biases.dtype),
            lhs is None or (lhs.shape, lhs.dtype),
            rhs is None or (rhs.shape, rhs.dtype),
            global_scale is None or (global_scale.shape, global_scale.dtype),
            options, id(gpu), stream and repr(stream), planned_for,
        )  # fmt: skip
    except AttributeError:
        return _stock(Operands(*operands), options, stream, hint)  # Not arrays: MLX raises its TypeError.
    prepared = _prepared.get(key)
    if prepared is None:
        if len(_prepared) >= _CACHE_LIMIT:
            _prepared.clear()
        prepared = _prepared[key] = _prepare(Operands(*operands), options, gpu, stream, planned_for)
    if transforming():
        fixed_shapes.nodes += 1
        return prepared.derivable(*operands)
    pacing.reached(x)
    return prepared.plain(*operands)


def _stock(operands: Operands, options: tuple[Any, ...], stream: Stream, hint: bool = False) -> mx.array:
    """With no indices, MLX's ``gather_qmm`` is its ``quantized_matmul``, errors included."""
    scaled = {} if operands.global_scale is None else {"global_scale": operands.global_scale}
    return stock.gather_qmm(*operands[:6], *options, **scaled, sorted_indices=hint, stream=stream)


def _prepare(
    operands: Operands, options: tuple[Any, ...], gpu: Gpu | None, stream: Stream, whole: Whole = None
) -> _Prepared:
    x, w, scales, biases, lhs, rhs, global_scale = operands
    op = "quantized_matmul" if lhs is None and rhs is None else "gather_qmm"
    if min(x.ndim, w.ndim - 1, scales.ndim - 1) < 1:
        raise ValueError(
            f"[{op}] x needs a dimension, and w and scales two, but got {x.shape}, {w.shape}, {scales.shape}."
        )
    # Building MLX's own node, which is never evaluated, gives its errors, shape and dtype.
    try:
        out = _stock(operands, options, stream)
    except ValueError as error:
        if "only supported on the GPU" not in str(error):
            raise
        out = _stock(operands._replace(global_scale=None), options, stream)
    require_float(op, out.dtype)
    transpose, *packing = options
    layout = lay_out(format_of(op, w, scales, biases, *packing), x, w, out, transpose, lhs is not None, rhs is not None)
    layout = replace(layout, problem=replace(layout.problem, scaled=global_scale is not None))
    shape, dtype = out.shape, out.dtype
    if not (out.size and layout.problem.k):
        return _Prepared(*[lambda *_: mx.zeros(shape, dtype, stream=stream)] * 2)
    if not (layout.left.count and layout.right.count):
        raise ValueError(f"[{op}] Cannot gather from an empty stack: x has shape {x.shape} and w {w.shape}.")
    problem = replace(layout.problem, items=whole[0], matrices=whole[1]) if whole else layout.problem
    run = Product(layout, plan.choose(problem, gpu), gpu, stream) if gpu else partial(reference, layout)

    def forward(*arguments: Any) -> mx.array:
        return run(Operands(*arguments))

    function = differentiable(forward, partial(_vjp, layout, gpu, stream), partial(_jvp, layout, stream))

    def derivable(x: mx.array, w: mx.array, scales: mx.array, biases: mx.array | None, *rest: Any) -> mx.array:
        w = without_derivative(w, RuntimeError, f"[{op}] There is no gradient wrt the quantized weights.")
        if biases is None:
            scales = without_derivative(scales, ValueError, f"[{op}] There is no gradient wrt scales in {options[3]}.")
        return function(x, w, scales, biases, *rest)

    return _Prepared((isinstance(run, Product) and run.shortcut(operands)) or forward, derivable)


def _clamped(layout: Layout, lhs: mx.array | None, rhs: mx.array | None) -> list[mx.array]:
    """Return the matrices that the kernels pick for each item."""
    return [
        mx.minimum(side.table(indices, layout.batch, None).astype(mx.uint32), side.count - 1)
        for side, indices in ((layout.left, lhs), (layout.right, rhs))
    ]


def _again(layout: Layout, operands: Operands, stream: Stream, flip: bool = False) -> mx.array:
    format = layout.problem.format
    return multiply(operands, (layout.problem.transpose != flip, format.group_size, format.bits, format.mode), stream)


def _vjp(
    layout: Layout, gpu: Gpu | None, stream: Stream, arguments: Sequence[Any], cotangent: mx.array
) -> list[mx.array | None]:
    problem, operands = layout.problem, Operands(*arguments)
    x, w, scales, biases, lhs, rhs, global_scale = operands
    rows, matrices = _clamped(layout, lhs, rhs) if problem.gathered else (None, None)
    each_item = _again(layout, operands._replace(x=cotangent, lhs=None, rhs=matrices), stream, flip=True)
    if lhs is None:
        [dx] = mx.vjp(lambda a: mx.broadcast_to(a, each_item.shape), [x.astype(each_item.dtype)], [each_item])[1]
    else:
        dx = mx.zeros((layout.left.count, *x.shape[-2:])).at[rows].add(each_item).reshape(x.shape)
    if global_scale is not None:
        unit = _again(layout, operands._replace(global_scale=mx.ones_like(global_scale)), stream)
        each_scale = (unit.astype(mx.float32) * cotangent).sum((-2, -1))
        return [dx, *[None] * 5, mx.zeros(global_scale.size).at[matrices].add(each_scale).reshape(global_scale.shape)]
    if biases is None:
        return [dx]
    if gpu and problem.gathered:
        return [dx, None, *scale_gradients(layout, x, w, rows, matrices, cotangent, gpu, stream)]

    def dense_product(scales: mx.array, biases: mx.array) -> mx.array:
        dense = dequantize(w, scales, biases, dtype=mx.float32, **problem.format.keywords)
        dense, left = dense.swapaxes(-1, -2) if problem.transpose else dense, x.astype(mx.float32)
        if problem.gathered:
            return mx.gather_mm(left, dense, rows, matrices)
        return left @ (dense if x.ndim > 2 else dense[(0,) * (dense.ndim - 2)])

    return [dx, None, *mx.vjp(dense_product, [scales, biases], [cotangent.astype(mx.float32)])[1]]


def _jvp(layout: Layout, stream: Stream, arguments: Sequence[Any], tangents: Sequence[Any]) -> mx.array:
    """The product is linear in x, in the global scale, and in the scales and biases together."""
    at, change = Operands(*arguments), Operands(*tangents)
    terms = [] if change.x is None else [at._replace(x=change.x)]
    if at.biases is not None and (change.scales is not None or change.biases is not None):
        terms.append(at._replace(scales=or_zeros(change.scales, at.scales), biases=or_zeros(change.biases, at.biases)))
    if change.global_scale is not None:
        terms.append(at._replace(global_scale=change.global_scale))
    return sum((_again(layout, term, stream) for term in terms), mx.zeros(layout.out_shape, layout.problem.out_dtype))
