"""Give a Metal kernel, which has no derivatives, those of its plain-op twin."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from backend_cuda.ops.autodiff import detached, or_zeros

Op = Callable[..., Sequence[mx.array]]


def with_derivatives(kernel: Op, twin: Op) -> Op:
    """Return ``kernel``, a function of two or more arrays, differentiated as ``twin``."""
    function = mx.custom_function(detached(lambda *arrays: list(kernel(*arrays))))

    def alike(*arrays: mx.array) -> list[mx.array]:
        # The two may differ in types and in axes of length one. The kernel's outputs are never evaluated here.
        pairs = zip(twin(*arrays), kernel(*arrays), strict=True)
        return [plain.astype(fast.dtype).reshape(fast.shape) for plain, fast in pairs]

    @function.vjp
    def _(arrays: Sequence[mx.array], cotangents: Sequence[mx.array], _outputs: Any) -> list[mx.array]:
        return mx.vjp(alike, list(arrays), list(cotangents))[1]

    @function.jvp
    def _(arrays: Sequence[mx.array], tangents: Sequence[mx.array | None]) -> list[mx.array]:
        return mx.jvp(alike, list(arrays), list(map(or_zeros, tangents, arrays)))[1]

    return function
