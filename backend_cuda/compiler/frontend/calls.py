"""Leave a ``call`` in the graph for what cannot be lowered. It runs as a launch of its own, between compiled ones.

A call has ``any_length`` if its function is also right for inputs of other sizes than the traced ones.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, opaque_ops, token_axis
from backend_cuda.compiler.ir.builder import Builder, Shape
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.ops import primitives

Spec = tuple[Shape, mx.Dtype]
Function = Callable[[list[mx.array]], Sequence[mx.array]]

_ARRAY = object()
"""Stands for an array among the arguments of a call."""


def opaque_call(
    name: str, function: Function, inputs: Sequence[mx.array], results: Sequence[Spec], any_length: bool, **attrs: Any
) -> list[mx.array]:
    """Return what stands, in a trace, for ``function(inputs)``. That runs at each step, and never in the trace."""
    (shape, dtype), *others = results
    attrs |= {"name": name, "function": function, "any_length": any_length}
    first = opaque_ops._emit(Op.CALL, inputs, shape, dtype, **attrs)
    rest = [opaque_ops._emit(Op.RESULT, [first], *spec, index=index) for index, spec in enumerate(others, 1)]
    return [first, *rest]


def spec_of(array: mx.array) -> Spec:
    return kv_axis.true_shape(array), array.dtype


def as_list(result: mx.array | Sequence[mx.array]) -> list[mx.array]:
    return [result] if isinstance(result, mx.array) else list(result)


def bind(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Function, list[mx.array]]:
    """Fix the arguments that are not arrays. Return a function of the others, and those."""
    values, positional, keywords = [*args, *kwargs.values()], len(args), list(kwargs)
    template = [_ARRAY if isinstance(each, mx.array) else each for each in values]

    def bound(arrays: list[mx.array]) -> list[mx.array]:
        remaining = iter(arrays)
        filled = [next(remaining) if each is _ARRAY else each for each in template]
        named = dict(zip(keywords, filled[positional:], strict=True))
        return as_list(function(*filled[:positional], **named))

    return bound, [each for each in values if isinstance(each, mx.array)]


def call_with(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], results: Sequence[Spec], any_length: bool
) -> list[mx.array]:
    """Record ``function(*arguments)``, which returns an array or several. Arguments that are not arrays are fixed."""
    return opaque_call(name, *bind(function, arguments, {}), results, any_length)


def primitive(
    b: Builder, name: str, state: list[Any], inputs: Sequence[Node], shapes: Sequence[Shape], dtype: mx.Dtype
) -> list[Node]:
    """Return the nodes of a call that makes the primitive again. MLX's function is looked up when it runs."""
    if name not in primitives.RULES:
        raise Unsupported(f"the primitive {name}")
    is_at_real_sizes = token_axis.is_tracing() and name == "ScatterAxis"  # A prompt marks the keys that it has picked.
    if any(size in kv_axis.SIZES for each in inputs for size in each.shape) and not is_at_real_sizes:
        raise Unsupported(f"the primitive {name}, along the length of a cache")
    rule, described = primitives.RULES[name], primitives.Primitive(name, state, shapes[0], dtype)

    def function(arrays: list[mx.array]) -> list[mx.array]:
        return as_list(rule(described, *arrays))

    try:
        results = function([mx.zeros(each.shape, each.dtype) for each in inputs])  # They are never evaluated.
    except (primitives.Unspellable, ValueError):
        raise Unsupported(f"the primitive {name}, in a form that no function of MLX makes") from None
    any_length = name not in primitives.SIZED
    first = b.node(Op.CALL, inputs, shapes[0], dtype, name=name, function=function, any_length=any_length)
    rest = [b.node(Op.RESULT, [first], shapes[i], results[i].dtype, index=i) for i in range(1, len(shapes))]
    return [first, *rest]


def custom_kernel(
    name: str,
    kernel: Callable[..., Any],
    *,
    inputs: Sequence[Any],
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[mx.Dtype],
    **options: Any,
) -> list[mx.array]:
    """Record a launch of what ``mx.fast.metal_kernel`` or ``mx.fast.cuda_kernel`` returned. Its grid is fixed."""
    shapes, dtypes = [tuple(map(int, shape)) for shape in output_shapes], list(output_dtypes)
    options = {key: value.copy() if isinstance(value, list) else value for key, value in options.items()}

    def launch(*values: Any) -> Any:
        return kernel(inputs=list(values), output_shapes=shapes, output_dtypes=dtypes, **options)

    if 0 in options["grid"]:  # It reads nothing, and a call is taken to come after its inputs.
        return as_list(launch(*inputs))
    return call_with(name, launch, inputs, list(zip(shapes, dtypes, strict=True)), any_length=False)
