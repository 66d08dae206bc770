"""Attach derivatives to a kernel launch."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

OLD_MLX = mx.__version__.startswith("0.30")


def differentiable(
    forward: Callable[..., mx.array],
    vjp: Callable[[Sequence[Any], mx.array], Sequence[mx.array | None]],
    jvp: Callable[[Sequence[Any], Sequence[Any]], mx.array],
) -> Any:
    """Return ``forward`` with its derivatives. Arguments may be ``None``.

    ``vjp(arguments, cotangent)`` gives the leading arguments' gradients, with ``None`` where there is none. MLX does
    not say which it needs, but evaluates only those. ``jvp(arguments, tangents)`` gets ``None`` for constants.
    """

    def detached(*arguments: mx.array | None) -> mx.array:
        return forward(*(each if each is None else mx.stop_gradient(each) for each in arguments))

    # Before 0.31, mx.jvp also walks into a custom function's body.
    function = mx.custom_function(detached if OLD_MLX else forward)

    @function.vjp
    def _(arguments: Sequence[Any], cotangent: mx.array, _output: mx.array) -> list[mx.array]:
        gradients = dict(enumerate(vjp(arguments, cotangent)))
        return [
            mx.zeros_like(argument) if gradients.get(i) is None else mx.array.astype(gradients[i], argument.dtype)
            for i, argument in enumerate(arguments)
            if argument is not None
        ]

    function.jvp(jvp)
    return function


def or_zeros(tangent: mx.array | None, like: mx.array) -> mx.array:
    return mx.zeros_like(like) if tangent is None else tangent
