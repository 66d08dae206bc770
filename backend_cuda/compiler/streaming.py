"""How a layer above tells the compiler of weights that are not on the GPU, and has a trace fetch them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

Emit = Callable[..., mx.array]
"""Adds an op to the trace. It takes the op, its operands, its shape, its dtype and its attributes."""
EmitProduct = Callable[[Sequence[mx.array]], mx.array]
"""Adds a product to the trace. It takes the indices into a stack of matrices, and then the stack's parts."""


class RoutedProduct(NamedTuple):
    """A ``gather_qmm`` that a trace has met."""

    x: mx.array
    """[items, rows, k]"""
    weights: tuple[mx.array, mx.array, mx.array | None]
    """The model's own codes, scales and biases."""
    routes: mx.array | None
    """The model's own indices. Products that are given the same array use the same experts."""
    experts: mx.array
    """Those indices, one for each item."""
    transpose: bool


Fetcher = Callable[[RoutedProduct, EmitProduct], mx.array | None]
"""Serves one trace. It emits what fetches a product's experts and then the product, unless they do not stream."""


class Source(Protocol):
    def is_streamed(self, array: mx.array) -> bool: ...

    def new_fetcher(self, emit: Emit) -> Fetcher: ...


class _NoSource:
    def is_streamed(self, array: mx.array) -> bool:
        return False

    def new_fetcher(self, emit: Emit) -> Fetcher:
        return lambda product, emit_product: None


source: Source = _NoSource()


def register(new: Source) -> None:
    global source
    source = new
