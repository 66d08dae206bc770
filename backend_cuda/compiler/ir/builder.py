"""Make nodes, merging equal ones and dropping those that do nothing."""

from collections.abc import Sequence
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir.graph import Node, Op

Shape = tuple[int, ...]


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Builder:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def node(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: mx.Dtype, **attrs: Any) -> Node:
        inputs = tuple(inputs)
        key = (op, inputs, shape, dtype, repr(attrs) if op == Op.SCALAR else tuple(attrs.items()))  # -0.0 == 0.0
        found = self._nodes.get(key)
        if found is None:
            found = self._nodes[key] = Node(op, inputs, shape, dtype, attrs)
        return found

    def scalar(self, value: float, dtype: mx.Dtype) -> Node:
        kind = bool if dtype == mx.bool_ else float if mx.issubdtype(dtype, mx.floating) else int
        return self.node(Op.SCALAR, (), (), dtype, value=kind(value))

    def iota(self, size: int) -> Node:
        return self.node(Op.IOTA, (), (size,), mx.int32)

    def positions(self, shape: Shape, axis: int) -> Node:
        """Return each element's index along ``axis``."""
        column = self.reshape(self.iota(shape[axis]), resized((1,) * len(shape), axis, shape[axis]))
        return self.broadcast(column, shape)

    def map(self, name: str, first: Node, *others: Node | float, dtype: mx.Dtype | None = None) -> Node:
        """Apply ``name``. The others are broadcast to ``first``, and numbers take the dtype of the last node."""
        like = next(each for each in (*others[::-1], first) if isinstance(each, Node)).dtype
        rest = (each if isinstance(each, Node) else self.scalar(each, like) for each in others)
        inputs = (first, *(self.broadcast(each, first.shape) for each in rest))
        return self.node(Op.MAP, inputs, first.shape, dtype or like, name=name)

    def compare(self, name: str, x: Node, other: Node | float) -> Node:
        return self.map(name, x, other, dtype=mx.bool_)

    def cast(self, x: Node, dtype: mx.Dtype) -> Node:
        if x.dtype == dtype:
            return x
        if x.op == Op.CAST and x.dtype == mx.float32 and x.inputs[0].dtype in (mx.float16, mx.bfloat16):
            return self.cast(x.inputs[0], dtype)
        return self.node(Op.CAST, (x,), x.shape, dtype)

    def reshape(self, x: Node, shape: Shape) -> Node:
        if x.op == Op.RESHAPE:
            x = x.inputs[0]
        if x.shape == shape:
            return x
        if x.op == Op.BROADCAST and not x.inputs[0].shape:
            return self.broadcast(x.inputs[0], shape)
        return self.node(Op.RESHAPE, (x,), shape, x.dtype)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        if x.op == Op.BROADCAST:
            x = x.inputs[0]
        if x.shape and prod(x.shape) == prod(shape):
            return self.reshape(x, shape)
        return x if x.shape == shape else self.node(Op.BROADCAST, (x,), shape, x.dtype)

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        if x.op == Op.TRANSPOSE:
            x, axes = x.inputs[0], [x.attrs["axes"][axis] for axis in axes]
        shape = tuple(x.shape[axis] for axis in axes)
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.node(Op.TRANSPOSE, (x,), shape, x.dtype, axes=tuple(axes))

    def swap(self, x: Node, a: int, b: int) -> Node:
        axes = list(range(len(x.shape)))
        axes[a], axes[b] = axes[b], axes[a]
        return self.transpose(x, axes)

    def swap_matrices(self, x: Node) -> Node:
        """Swap the last two axes beneath any change to the batch axes, where it can cancel another transpose."""
        if x.op in (Op.BROADCAST, Op.RESHAPE) and x.inputs[0].shape[-2:] == x.shape[-2:]:
            return getattr(self, x.op)(self.swap_matrices(x.inputs[0]), (*x.shape[:-2], x.shape[-1], x.shape[-2]))
        return self.swap(x, -1, -2)

    def slice(self, x: Node, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> Node:
        steps = tuple(step if size > 1 else 1 for step, size in zip(steps, shape, strict=True))
        if shape == x.shape and all(step == 1 for step in steps):
            return x
        return self.node(Op.SLICE, (x,), shape, x.dtype, starts=tuple(starts), steps=steps)

    def cut(self, x: Node, axis: int, start: int, size: int, step: int = 1) -> Node:
        """Slice one axis."""
        zeros, ones = (0,) * len(x.shape), (1,) * len(x.shape)
        return self.slice(x, resized(zeros, axis, start), resized(ones, axis, step), resized(x.shape, axis, size))

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [part for part in parts if part.shape[axis]] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.node(Op.CONCATENATE, parts, shape, parts[0].dtype, axis=axis)

    def take(self, x: Node, indices: Node, axis: int) -> Node:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if indices.op == Op.IOTA and shape == x.shape:
            return x
        return self.node(Op.TAKE, (x, indices), shape, x.dtype, axis=axis)

    def take_along(self, x: Node, indices: Node, axis: int) -> Node:
        return self.node(Op.TAKE_ALONG, (x, indices), indices.shape, x.dtype, axis=axis)

    def put_along(self, x: Node, indices: Node, values: Node, axis: int) -> Node:
        return self.node(Op.PUT_ALONG, (x, self.broadcast(indices, values.shape), values), x.shape, x.dtype, axis=axis)

    def reduce(self, kind: str, x: Node, **attrs: Any) -> Node:
        if x.shape[-1] == 1:
            return x
        return self.node(Op.REDUCE, (x,), (*x.shape[:-1], 1), x.dtype, kind=kind, **attrs)

    def matmul(self, x: Node, w: Node) -> Node:
        return self.node(Op.MATMUL, (x, w), (*x.shape[:-1], w.shape[-2]), x.dtype)
