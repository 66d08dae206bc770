"""Leave a ``call`` in the graph for what cannot be lowered. It runs as a launch of its own, between compiled ones.

A call has ``any_length`` if its function is also right for inputs of other sizes than the traced ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.frontend import opaque_ops
from backend_cuda.compiler.frontend.kv_axis import true_shape
from backend_cuda.compiler.ir.graph import Op

Spec = tuple[tuple[int, ...], mx.Dtype]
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
    return true_shape(array), array.dtype


def call_with(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], results: Sequence[Spec], any_length: bool
) -> list[mx.array]:
    """Record ``function(*arguments)``, which returns an array or several. Arguments that are not arrays are fixed."""
    template = [_ARRAY if isinstance(each, mx.array) else each for each in arguments]

    def run(arrays: list[mx.array]) -> list[mx.array]:
        remaining = iter(arrays)
        return as_list(function(*(next(remaining) if each is _ARRAY else each for each in template)))

    inputs = [each for each in arguments if isinstance(each, mx.array)]
    return opaque_call(name, run, inputs, results, any_length)


def as_list(result: mx.array | Sequence[mx.array]) -> list[mx.array]:
    return [result] if isinstance(result, mx.array) else list(result)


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

    return call_with(name, launch, inputs, list(zip(shapes, dtypes, strict=True)), any_length=False)
