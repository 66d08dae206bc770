"""The activations that MLX and mlx-lm define with ``mx.compile(shapeless=True)``, as small generated kernels.

MLX takes seconds to compile each, which would be most of the wait for a first token.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from math import gcd, prod
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.codegen import render
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.ops import shapeless as any_shape
from backend_cuda.ops.layout import select
from backend_cuda.runtime import device
from backend_cuda.runtime.launch import C_TYPES, Kernel, Launch, Shape, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.replacement import Replacement
from backend_cuda.runtime.tracing import transforming

_LIBRARIES = ("mlx.nn.", "mlx_lm.models.")
_CONSTANTS = (bool, int, float, type(None))
_THREADS, _MAX_SHAPES = 256, 256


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
        places = [i for i, each in enumerate(values) if type(each) is mx.array]
        key = (*kwargs, *((x.dtype, *(n == 1 for n in x.shape)) if type(x) is mx.array else repr(x) for x in values))
        if key not in graphs:
            graphs[key] = _trace(fun, args, kwargs, [values[i] for i in places])
        if (graph := graphs[key]) is None:
            return None, []
        places = [places[slot] for slot in _slots(graph)]
        return _plan(graph, gpu, [values[i].shape for i in places]), places

    @wraps(fun)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        values, gpu = (*args, *kwargs.values()), device.target()
        kinds = [(x.shape, x.dtype) if type(x) is mx.array else type(x) in _CONSTANTS and repr(x) for x in values]
        if not gpu or False in kinds or transforming():
            return by_mlx(*args, **kwargs)
        if (found := launches.get(key := (gpu, *kwargs, *kinds))) is None:
            if len(launches) >= _MAX_SHAPES:
                launches.clear()
            found = launches[key] = prepare(args, kwargs, gpu)
        launch, places = found
        return launch([values[i] for i in places])[0] if launch else by_mlx(*args, **kwargs)

    return Replacement(compiled, by_mlx)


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
    fits = all(map(is_pointwise, walk([graph]))) and (slots := _slots(graph))
    return graph if fits and graph.shape == mx.broadcast_shapes(*(arrays[slot].shape for slot in slots)) else None


def _slots(graph: Node) -> list[int]:
    return [node.attrs["slot"] for node in walk([graph]) if node.op == Op.INPUT]


def _plan(graph: Node, gpu: Gpu, shapes: Sequence[Shape]) -> Launch | None:
    shape = mx.broadcast_shapes(*shapes)
    size, selectors = prod(shape), [select(each, shape, False) for each in shapes]
    if not (0 < size < 2**31 and all(each.repeat for each in selectors)):
        return None
    width = 8 if gcd(size, 8) == 8 else 1
    return _kernel(graph, tuple(prod(each) == size for each in shapes), width, gpu).bound(
        (shape,),
        (graph.dtype,),
        (*(n for each in selectors for n in (each.repeat, each.count)), size),
        repeated=shape[1:2] == (1,),  # One token of each sequence.
        blocks=(ceil_div(size, width * _THREADS),),
        threads=_THREADS,
    )


@cache
def _kernel(graph: Node, whole: tuple[bool, ...], width: int, gpu: Gpu) -> Kernel:
    nodes = walk([graph])
    names, inputs = {node: f"v{i}" for i, node in enumerate(nodes)}, [node for node in nodes if node.op == Op.INPUT]

    def text(node: Node) -> str:
        operands = [names[each] for each in node.inputs]
        if node.op == Op.INPUT:
            return f"in{inputs.index(node)}.at[i]"
        if node.op == Op.SCALAR:
            return render.scalar(node.attrs["value"], node.dtype)
        if node.op == Op.MAP:
            return render.elementwise(node.attrs["name"], operands, node.dtype)
        return render.converted(operands[0], node.dtype) if node.op == Op.CAST else operands[0]

    numbers, vector = range(len(inputs)), f"Vector<{C_TYPES[graph.dtype]}, {width}>"
    lines = [
        '#include "generated/pointwise.cuh"\nextern "C" __global__ void KERNEL(',
        *(f"const {C_TYPES[node.dtype]}* x{i}," for i, node in enumerate(inputs)),
        f"{vector}* out,",
        *(f"int repeat{i}, int count{i}," for i in numbers),
        f"int size) {{\nconst u32 first = (blockIdx.x * {_THREADS} + threadIdx.x) * {width};",
        "if (first >= size) return;",
        *(
            f"const auto in{i} = read_operand<{width}, {whole[i]:d}>(x{i}, first, repeat{i}, count{i});"
            for i in numbers
        ),
        f"{vector} results;\nUNROLL for (int i = 0; i < {width}; ++i) {{",
        *(f"const {render.register_type(node.dtype)} {names[node]} = {text(node)};" for node in nodes),
        f"results.at[i] = {names[graph]};\n}}\nout[first / {width}] = results;\n}}",
    ]
    return Kernel("pointwise", "\n".join(lines), gpu)
