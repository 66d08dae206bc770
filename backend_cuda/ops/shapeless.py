"""``mx.compile(shapeless=True)`` for functions that launch kernels.

A kernel's launch is fixed to its shapes, so such a function is traced once per shape instead. The results are the same.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from backend_cuda.runtime import stock
from backend_cuda.runtime.launch import fixed_shapes
from backend_cuda.runtime.replacement import Replacement


def compile(fun: Callable[..., Any], inputs: Any = None, outputs: Any = None, shapeless: bool = False) -> Any:
    """Compile ``fun`` as ``mx.compile`` does."""
    per_shape = stock.compile(fun, inputs, outputs)
    if not shapeless or outputs is not None:  # An abandoned trace would leave its tracers in `outputs`.
        return per_shape
    is_fixed = False

    def traced(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_fixed
        before = fixed_shapes.nodes
        result = fun(*args, **kwargs)
        is_fixed |= fixed_shapes.nodes != before
        return result

    any_shape = stock.compile(traced, inputs, outputs, shapeless=True)

    @wraps(fun)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if not is_fixed:
            try:
                return any_shape(*args, **kwargs)
            except ValueError:  # After the trace, MLX asks each node for its shapes.
                if not is_fixed:
                    raise
        return per_shape(*args, **kwargs)

    return Replacement(compiled, per_shape)
