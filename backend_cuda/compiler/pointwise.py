"""The activations that MLX and mlx-lm define with ``mx.compile(shapeless=True)``, as small generated kernels.

They share a compiled step's code for each op, and so its roundings.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.codegen.body import Body
from backend_cuda.compiler.codegen.index import ZERO, Coords
from backend_cuda.compiler.codegen.render import register_type
from backend_cuda.compiler.codegen.values import Values
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.ops import shapeless as any_shape
from backend_cuda.ops.layout import select
from backend_cuda.ops.numbers import LARGE
from backend_cuda.runtime import device
from backend_cuda.runtime.launch import C_TYPES, Kernel, Launch, Shape, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.replacement import Replacement
from backend_cuda.runtime.tracing import transforming

_LIBRARIES = ("mlx.nn.", "mlx_lm.models.", "mlx_vlm.models.", "mlx_audio.")
_CONSTANTS = (bool, int, float, type(None))
_THREADS = 256
_WIDTH = 8  # Half-precision values in the widest load.
_MAX_SHAPES = 256
"""Launches that a function keeps. Prompts have every length, so there must be a limit."""


def compile(fun: Callable[..., Any], inputs: Any = None, outputs: Any = None, shapeless: bool = False) -> Any:
    """Compile ``fun`` as ``mx.compile`` does."""
    by_mlx = any_shape.compile(fun, inputs, outputs, shapeless)
    if not (shapeless and inputs is outputs is None and str(getattr(fun, "__module__", "")).startswith(_LIBRARIES)):
        return by_mlx
    graphs: dict[Any, Node | None] = {}
    launches: dict[Any, tuple[Launch | None, list[int]]] = {}

    def prepare(args: Sequence[Any], kwargs: dict[str, Any], gpu: Gpu) -> tuple[Launch | None, list[int]]:
        """Return the launch, if there can be one, and which of the arguments it takes."""
        values = (*args, *kwargs.values())
        positions = [i for i, each in enumerate(values) if type(each) is mx.array]
        key = (*kwargs, *map(_kind_for_a_trace, values))
        if key not in graphs:
            graphs[key] = _trace(fun, args, kwargs, [values[i] for i in positions])
        graph = graphs[key]
        if graph is None:
            return None, []
        positions = [positions[slot] for slot in _slots(graph)]
        return _plan(graph, gpu, [values[i].shape for i in positions]), positions

    @wraps(fun)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        values, gpu = (*args, *kwargs.values()), device.target()
        kinds = [(x.shape, x.dtype) if type(x) is mx.array else type(x) in _CONSTANTS and repr(x) for x in values]
        if not gpu or False in kinds or transforming():
            return by_mlx(*args, **kwargs)
        key = (gpu, *kwargs, *kinds)
        found = launches.get(key)
        if found is None:
            if len(launches) >= _MAX_SHAPES:
                launches.clear()
            found = launches[key] = prepare(args, kwargs, gpu)
        launch, positions = found
        return launch([values[i] for i in positions])[0] if launch else by_mlx(*args, **kwargs)

    return Replacement(compiled, by_mlx)


def _kind_for_a_trace(value: Any) -> Any:
    """One trace serves all arrays that are broadcast along the same axes."""
    if type(value) is not mx.array:
        return repr(value)
    return value.dtype, *(length == 1 for length in value.shape)


def _trace(fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], arrays: list[mx.array]) -> Node | None:
    """Return the function's graph, if it gives one array, and each element comes from that element of each input."""
    from backend_cuda.compiler.frontend.trace import trace

    def traced(inputs: list[mx.array], _integers: Any) -> list[mx.array]:
        fresh = iter(inputs)
        values = [next(fresh) if type(each) is mx.array else each for each in (*args, *kwargs.values())]
        result = fun(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        if type(result) is not mx.array:
            raise Unsupported("several results")
        return [result]

    def is_pointwise(node: Node) -> bool:
        only_adds_axes = node.op == Op.RESHAPE and node.shape[-len(node.inputs[0].shape) :] == node.inputs[0].shape
        return only_adds_axes or node.op in (Op.INPUT, Op.SCALAR, Op.MAP, Op.CAST, Op.BROADCAST)

    try:
        [graph] = trace(traced, arrays)
    except Unsupported:
        return None
    shapes = [arrays[slot].shape for slot in _slots(graph)]
    if not shapes or not all(map(is_pointwise, walk([graph]))):
        return None
    return graph if graph.shape == mx.broadcast_shapes(*shapes) else None


def _inputs(graph: Node) -> list[Node]:
    return [node for node in walk([graph]) if node.op == Op.INPUT]


def _slots(graph: Node) -> list[int]:
    return [node.attrs["slot"] for node in _inputs(graph)]


def _plan(graph: Node, gpu: Gpu, shapes: Sequence[Shape]) -> Launch | None:
    shape = mx.broadcast_shapes(*shapes)
    size, selectors = prod(shape), [select(each, shape, False) for each in shapes]
    if not (0 < size < 2**31 and all(each.repeat for each in selectors)):
        return None
    if size < LARGE and sum(node.op == Op.MAP for node in walk([graph])) == 1:
        return None  # For one op, such as ReLU, MLX has a kernel already, and launches it in less of the host's time.
    width = 1 if size % _WIDTH else _WIDTH
    return _kernel(graph, tuple(prod(each) == size for each in shapes), width, gpu).bound(
        (shape,),
        (graph.dtype,),
        (*(n for each in selectors for n in (each.repeat, each.count)), size),
        repeated=shape[1:2] == (1,),  # One token of each sequence.
        blocks=(ceil_div(size, width * _THREADS),),
        threads=_THREADS,
    )


class _Elements(Values):
    """The thread has loaded its elements of each input, and is at the ``i``-th."""

    def __init__(self, body: Body, inputs: list[Node]) -> None:
        super().__init__(body)
        self._inputs = inputs

    def load(self, node: Node, coords: Coords) -> str:
        return self.body.let(register_type(node.dtype), f"in{self._inputs.index(node)}.at[i]")

    def pointer(self, node: Node, constant: bool = True) -> str:
        return f"x{self._inputs.index(node)}"


@cache
def _kernel(graph: Node, whole: tuple[bool, ...], width: int, gpu: Gpu) -> Kernel:
    """``whole`` says which inputs have the result's size. Each thread makes ``width`` neighbouring elements."""
    body, inputs = Body(), _inputs(graph)
    with body.stage(inline=True):
        result = _Elements(body, inputs).at(graph, (ZERO,) * len(graph.shape))
        body.emit(f"results.at[i] = {result};")
    vector = f"Vector<{C_TYPES[graph.dtype]}, {width}>"
    pointers = [f"const {C_TYPES[node.dtype]}* x{i}" for i, node in enumerate(inputs)]
    broadcasts = [f"int repeat{i}, int count{i}" for i in range(len(inputs))]
    parameters = ", ".join([*pointers, f"{vector}* out", *broadcasts, "int size"])
    lines = [
        '#include "generated/pointwise.cuh"',
        f'extern "C" __global__ void KERNEL({parameters}) {{',
        f"const u32 first = (blockIdx.x * {_THREADS} + threadIdx.x) * {width};",
        "if (first >= size) return;",
    ]
    for i, is_whole in enumerate(whole):
        lines.append(f"const auto in{i} = read_operand<{width}, {is_whole:d}>(x{i}, first, repeat{i}, count{i});")
    lines += [f"{vector} results;", f"UNROLL for (int i = 0; i < {width}; ++i) {{", body.text(), "}"]
    lines += [f"out[first / {width}] = results;", "}"]
    return Kernel("pointwise", "\n".join(lines), gpu)
