"""Turn a pure function of arrays and integers into a graph, through MLX's exporter."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import mlx.core as mx

from backend_cuda.compiler import collectives
from backend_cuda.compiler.frontend import opaque_ops
from backend_cuda.compiler.frontend.integers import TracedInt
from backend_cuda.compiler.frontend.lowering import Primitive, lower
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.runtime import stock

Function = Callable[[list[mx.array], list[TracedInt]], Sequence[mx.array]]


def trace(function: Function, arrays: Sequence[mx.array], integers: int = 0) -> list[Node]:
    """Return the graph of ``function(arrays, integers)``, whose integers arrive as int32 arrays of shape ``()``.

    Only the shapes and dtypes of ``arrays`` matter. Evaluated arrays that the function captures become weights.
    """
    tags: list[opaque_ops.Tag] = []
    records: list[dict[str, Any]] = []

    def traced(marker: mx.array, *inputs: mx.array) -> list[mx.array]:
        with opaque_ops.recording(marker, tags), collectives.tracing():
            numbers = [TracedInt(x, slot) for slot, x in enumerate(inputs[len(arrays) :])]
            return list(function(list(inputs[: len(arrays)]), numbers))

    examples = [mx.array(0), *(mx.zeros(x.shape, x.dtype) for x in arrays), *(mx.array(0) for _ in range(integers))]
    try:
        with opaque_ops.LOCK, _uncompiled(), _without_custom_derivatives():
            stock.export_function(records.append, traced, *examples)
    except Unsupported:
        raise
    except Exception as error:  # Whatever the model cannot do with traced arrays, it does op by op.
        raise Unsupported(_reason(error)) from error
    outputs = _graph(records, tags, len(arrays))
    nodes = walk(node for node in outputs if node.op != Op.INPUT)  # No kernel touches an input that is only handed on.
    if any(0 in node.shape or node.dtype == mx.float64 for node in nodes):
        raise Unsupported("an array that is empty or float64")
    buffers = [node.inputs[0] for node in nodes if node.op == Op.CACHE_WRITE]
    buffers += [node.attrs["slot"] for node in nodes if node.op == Op.KV_APPEND]
    if len(set(buffers)) < len(buffers):
        raise Unsupported("a cache whose values are replaced after they were read")
    return outputs


def _reason(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if "Unable to get state for primitive" in text:
        return f"the primitive {text.split()[-1]}"
    if isinstance(error, UnicodeDecodeError):  # MLX's exporter takes a kernel's image for text.
        return "a precompiled kernel"
    if opaque_ops.HiddenKeys.__name__ in str(error):  # An op was given them, and lists its arguments' types.
        return "the model reads a cache's 'keys'"
    if text.startswith(("[eval]", "[async_eval]")):
        return "the model reads a value of the step in Python"
    return f"tracing raised {type(error).__name__}: {text[:120]}"


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Have compiled functions show their ops. MLX does not tell whether compilation is on, so count its traces."""
    calls = count()
    probe = stock.compile(lambda x: x + next(calls))
    probe(mx.array(0)), probe(mx.array(0))
    mx.disable_compile()
    try:
        yield
    finally:
        if next(calls) == 1:
            mx.enable_compile()


@contextmanager
def _without_custom_derivatives() -> Iterator[None]:
    """Have each ``mx.custom_function`` show its ops, which MLX's exporter cannot list behind their wrapper."""
    original = mx.custom_function.__call__

    def call(self: mx.custom_function, *args: Any, **kwargs: Any) -> Any:
        if not opaque_ops.is_recording():
            return original(self, *args, **kwargs)
        function = next(each for each in gc.get_referents(self) if each is not type(self))  # No attribute gives it.
        return function(*args, **kwargs)

    mx.custom_function.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        mx.custom_function.__call__ = original  # type: ignore[method-assign]


def _graph(records: Sequence[dict[str, Any]], tags: Sequence[opaque_ops.Tag], arrays: int) -> list[Node]:
    b, nodes = Builder(), dict[str, Node]()
    header = {record["type"]: record[record["type"]] for record in records[:4] if record["type"] in record}
    (marker, _, _), *inputs = header["inputs"]
    nodes[marker] = b.scalar(0, mx.int32)
    for slot, (name, shape, dtype) in enumerate(inputs):
        op, slot = (Op.INPUT, slot) if slot < arrays else (Op.INTEGER, slot - arrays)
        nodes[name] = b.node(op, (), tuple(shape), dtype, slot=slot)
    for name, array in header["constants"]:
        if array.ndim or array.dtype == mx.complex64:
            nodes[name] = Node(Op.WEIGHT, (), array.shape, array.dtype, {"array": array})
        else:
            nodes[name] = b.scalar(array.item(), array.dtype)
    for record in records[4:]:
        operands = [nodes[name] for name, _, _ in record["inputs"]]
        shapes = [tuple(shape) for _, shape, _ in record["outputs"]]
        dtype = record["outputs"][0][2]
        if record["name"] == "Depends" and len(operands) > 2 and record["inputs"][1][0] == marker:
            op, attrs = tags[operands[2].attrs["value"]]
            results = [b.node(op, operands[3:], shapes[0], dtype, **attrs)]
        else:
            results = lower(b, Primitive(record["name"], operands, record["arguments"], shapes[0], dtype, shapes))
        for (name, _, _), node in zip(record["outputs"], results, strict=True):
            nodes[name] = node
    return [nodes[name] for name, _, _ in header["outputs"]]
