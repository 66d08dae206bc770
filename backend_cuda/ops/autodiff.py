"""Attach derivatives to a kernel launch."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import mlx.core as mx

from backend_cuda.runtime.tracing import is_traced


def differentiable(
    forward: Callable[..., mx.array],
    vjp: Callable[[Sequence[Any], mx.array], Sequence[mx.array | None]],
    jvp: Callable[[Sequence[Any], Sequence[Any]], mx.array],
) -> Any:
    """Return ``forward`` with its derivatives. Arguments may be ``None``.

    ``vjp(arguments, cotangent)`` gives the leading arguments' gradients, with ``None`` where there is none. MLX does
    not say which it needs, but evaluates only those. ``jvp(arguments, tangents)`` gets ``None`` for constants.
    """
    function = mx.custom_function(detached(forward))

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


def detached(body: Callable[..., Any]) -> Callable[..., Any]:
    """Return the body for a custom function. Before MLX 0.32.5, ``mx.jvp`` also walks into a body that it can see."""
    return lambda *arguments: body(*(each if each is None else mx.stop_gradient(each) for each in arguments))


def without_derivative(array: mx.array, kind: type, message: str) -> mx.array:
    """Return ``array``, such that asking for a derivative with respect to it raises.

    A custom ``vjp`` is not told which gradients are wanted, so it could only answer zero.
    """
    return _refusing(kind, message)(array) if is_traced(array) else array


@cache
def _refusing(kind: type, message: str) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise kind(message)

    return differentiable(lambda array: array, refuse, refuse)


def or_zeros(tangent: mx.array | None, like: mx.array) -> mx.array:
    return mx.zeros_like(like) if tangent is None else tangent
