"""Tell whether MLX is tracing."""

from functools import cache

import mlx.core as mx


def transforming() -> bool:
    """Say whether the caller is inside ``mx.compile``, ``mx.grad``, ``mx.vmap`` or another transformation."""
    try:
        mx.async_eval(_tracer())
    except (ValueError, RuntimeError) as error:  # MLX takes an array for a tracer only while something is traced.
        return isinstance(error, ValueError)
    raise AssertionError("MLX evaluated a tracer")


@cache
def _tracer() -> mx.array:
    leaked: list[mx.array] = []

    def leak(x: mx.array) -> mx.array:
        leaked.append(x)
        return x

    mx.export_function(lambda _: None, leak, mx.array(0))
    return leaked[0]
