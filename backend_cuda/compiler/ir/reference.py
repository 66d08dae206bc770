"""Run a graph in plain MLX: the definition of each op, and the ``cpu`` backend's runner."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.compiler.ir.graph import Node, Op, Runner, walk
from backend_cuda.ops import gated_delta
from backend_cuda.ops.formats import cast
from backend_cuda.runtime import stock


def build(outputs: Sequence[Node]) -> Runner:
    """Return a runner that, like the GPU's, writes into the buffers of ``cache_write``."""
    nodes = walk(outputs)

    def run(arrays: Sequence[mx.array], integers: Sequence[int]) -> list[mx.array]:
        values: dict[Node, mx.array] = {}
        returned: dict[Node, Sequence[mx.array]] = {}
        for node in nodes:
            if node.op == Op.INPUT:
                values[node] = arrays[node.attrs["slot"]]
            elif node.op == Op.INTEGER:
                values[node] = mx.array(integers[node.attrs["slot"]], mx.int32)
            elif node.op == Op.CALL:
                returned[node] = node.attrs["function"]([values[each] for each in node.inputs])
                values[node] = returned[node][0]
            elif node.op == Op.RESULT:
                values[node] = returned[node.inputs[0]][node.attrs["index"]]
            else:
                source = node.inputs[0] if node.op == Op.DELTA_OUTPUT else node
                values[node] = evaluate(node, [values[each] for each in source.inputs])
        results = [values[node.inputs[0] if node.op == Op.CACHE_WRITE else node] for node in outputs]
        mx.eval(results)  # The next step overwrites what they read.
        return results

    return run


def evaluate(node: Node, inputs: Sequence[mx.array]) -> mx.array:
    """Return one node's value. A ``delta_output`` takes the inputs of its ``delta_state``."""
    attrs = node.attrs
    x: Any = inputs[0] if inputs else None
    match node.op:
        case Op.WEIGHT:
            return attrs["array"]
        case Op.STACK:
            return mx.stack(list(inputs))
        case Op.SCALAR:
            return mx.array(attrs["value"], node.dtype)
        case Op.IOTA:
            return mx.arange(node.shape[0], dtype=mx.int32)
        case Op.MAP if attrs["name"] in ("floor_divide", "truncate_divide"):
            quotient, rest = mx.divmod(*inputs)  # It rounds down in every version.
            return quotient if attrs["name"] == "floor_divide" else quotient + ((quotient < 0) & (rest != 0))
        case Op.MAP:
            return getattr(mx, attrs["name"])(*inputs)
        case Op.CAST:
            return x.astype(node.dtype)
        case Op.RESHAPE:
            return x.reshape(node.shape)
        case Op.BROADCAST:
            return mx.broadcast_to(x, node.shape)
        case Op.TRANSPOSE:
            return x.transpose(attrs["axes"])
        case Op.SLICE:
            return x[tuple(map(_span, attrs["starts"], attrs["steps"], node.shape))]
        case Op.CONCATENATE:
            return mx.concatenate(list(inputs), attrs["axis"])
        case Op.TAKE | Op.TAKE_ALONG:
            take = mx.take if node.op == Op.TAKE else mx.take_along_axis
            return take(x, _clamped(inputs[1], x.shape[attrs["axis"]]), attrs["axis"])
        case Op.PUT_ALONG:
            return mx.put_along_axis(x, _clamped(inputs[1], x.shape[attrs["axis"]]), inputs[2], attrs["axis"])
        case Op.REDUCE:
            wide = x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x
            return getattr(mx, attrs["kind"])(wide, -1, keepdims=True).astype(node.dtype)
        case Op.ARGSORT:
            return mx.argsort(x, -1)
        case Op.TOP_K:
            order, count = mx.argsort(x[..., : inputs[1].item()], -1), node.shape[-1]
            return mx.sort(order[..., -count:] if attrs["largest"] else order[..., :count], -1)
        case Op.MATMUL:
            return (x.astype(mx.float32) @ inputs[1].astype(mx.float32).swapaxes(-1, -2)).astype(node.dtype)
        case Op.DEQUANTIZE:
            return stock.dequantize(*_wide(inputs), dtype=mx.float32, **attrs["format"].keywords).astype(node.dtype)
        case Op.QMM:
            y = stock.quantized_matmul(x.astype(mx.float32), *_wide(inputs[1:]), **attrs["format"].keywords)
            return y.astype(node.dtype)
        case Op.GATHER_QMM:
            rhs = mx.minimum(inputs[1].astype(mx.uint32), len(inputs[2]) - 1)
            operands = (x.astype(mx.float32), *_wide(inputs[2:]), None, rhs, attrs["transpose"])
            return stock.gather_qmm(*operands, **attrs["format"].keywords).astype(node.dtype)
        case Op.CACHE_WRITE:
            _, rows, position, sequences = inputs
            write_rows(x, rows[: len(x)], position.item())
            return x[mx.minimum(mx.arange(len(rows)), sequences - 1)]
        case Op.ATTENTION:
            return _attention(node, *inputs)
        case Op.DELTA_STATE | Op.DELTA_OUTPUT:
            y, state = gated_delta.reference(*[*(each[:, None] for each in inputs[:5]), inputs[5]])
            return (state if node.op == Op.DELTA_STATE else y[:, 0]).astype(node.dtype)
    raise ValueError(f"[step] There is no op '{node.op}'.")


def write_rows(buffer: mx.array, rows: mx.array, position: int) -> None:
    """Write into a KV buffer's own memory, unseen by MLX, as the GPU's kernels do."""
    _bytes(buffer)[:, :, position : position + rows.shape[2]] = _bytes(rows)


def _span(start: int, step: int, size: int) -> slice:
    stop = start + step * size
    return slice(start, None if stop < 0 else stop, step)


def _clamped(indices: mx.array, size: int) -> mx.array:
    indices = indices.astype(mx.int64)
    return mx.clip(mx.where(indices < 0, indices + size, indices), 0, size - 1)


def _wide(packed: Sequence[mx.array]) -> tuple[mx.array, mx.array, mx.array | None]:
    w, scales, *biases = packed
    return (w, cast(scales, mx.float32), cast(biases[0], mx.float32)) if biases else (w, scales, None)


def _bytes(array: mx.array) -> np.ndarray:
    """Return the array's own memory. NumPy has no bfloat16."""
    return np.array(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array, copy=False)


def _attention(node: Node, q: mx.array, k: mx.array, v: mx.array, length: mx.array, *rest: mx.array) -> mx.array:
    used, repeats = length.item(), q.shape[1] // k.shape[1]
    k, v = (mx.repeat(each[:, :, :used].astype(mx.float32), repeats, axis=1) for each in (k, v))
    scores = (q.astype(mx.float32) * node.attrs["scale"]) @ k.swapaxes(-1, -2)
    if node.attrs["causal"]:
        scores = mx.where(mx.tri(q.shape[2], used, used - q.shape[2]), scores, -mx.inf)
    if node.attrs["masked"]:
        mask = rest[0][..., :used]
        if mask.dtype == mx.bool_:
            scores, v = mx.where(mask, scores, mx.finfo(mx.float32).min), mx.where(mask.any(-2)[..., None], v, 0)
        else:
            scores = scores + mask
    if node.attrs["sinks"]:
        sinks = mx.broadcast_to(rest[-1].astype(mx.float32)[:, None, None], (*scores.shape[:3], 1))
        scores = mx.concatenate([scores, sinks], axis=-1)
    return (mx.softmax(scores, axis=-1)[..., :used] @ v).astype(node.dtype)
