"""Launches that are MLX's own ops, or ours as they run op by op, at the real sizes.

They serve what no kernel of a program takes, and on the ``cpu`` backend, everything.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import mlx.core as mx

from backend_cuda.compiler.frontend.token_axis import SEQUENCES, TOKENS
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.prompt import batches, sizes
from backend_cuda.compiler.prompt.sizes import Lengths
from backend_cuda.ops import gated_delta, last_row
from backend_cuda.ops.numbers import on_device
from backend_cuda.runtime import stock
from backend_cuda.tuning.prompt import MAX_WHOLE_HEAD_TOKENS


class Eager(ABC):
    @abstractmethod
    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]: ...


@dataclass
class Evaluate(Eager):
    """One node. It takes the node's inputs, where a mask need not be broadcast, and returns all its results."""

    node: Node

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        if self.node.op == Op.CALL:
            return self.node.attrs["function"](arrays)
        if self.node.op == Op.DELTA_SCAN:
            return gated_delta.gated_delta(*arrays)
        return [evaluate(self.node, arrays, lengths)]


@dataclass
class Head(Eager):
    """The product that makes the logits, and the elementwise ops after it. ``inputs`` begin with its activations.

    The last token's logits are computed apart, so a caller who reads only those pays for no others.
    """

    inputs: list[Node]
    nodes: list[Node]

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        x, *others = arrays
        if lengths.tokens <= MAX_WHOLE_HEAD_TOKENS or lengths.sequences > 1:
            return [self._logits(arrays, lengths)]
        last = self._logits([x[..., -1:, :], *others], Lengths([1]))
        return [last_row.with_last_row(self._logits(arrays, lengths), last)]

    def _logits(self, arrays: list[mx.array], lengths: Lengths) -> mx.array:
        values = dict(zip(self.inputs, arrays, strict=True))
        for node in self.nodes:
            values[node] = evaluate(node, [values[each] for each in node.inputs], lengths)
        return values[self.nodes[-1]]


class _RowOrder:
    """Kernels keep an array by sequence, and then by token. ``whole`` is the node of a batch, or else ``node``."""

    def __init__(self, node: Node, whole: Node) -> None:
        self.shape, self.row_shape = whole.shape, sizes.row_shape(node)
        self.split = list(node.shape)
        """The shape with an axis of its own for the sequences."""
        first = sizes.varying_axes(node)
        if whole is not node and (axis := batches.batch_axis(whole)) is not None:
            self.split.insert(axis, SEQUENCES)
            first = [axis, *(each + (each >= axis) for each in first)]
        self.axes = [*first, *(axis for axis in range(len(self.split)) if axis not in first)]
        self.row_axes = self.axes[: len(first)]
        moved = [axis for axis in self.axes if self.split[axis] > 1]
        self.moves = moved != sorted(moved)


class FromRows(_RowOrder, Eager):
    """A view of a kernel's output, which has spare rows, in the node's own shape."""

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        [stored], split = arrays, lengths.shape(self.split)
        rows, shape = prod(split[axis] for axis in self.row_axes), lengths.shape(self.shape)
        if stored.shape[1:] != self.row_shape:
            stored = stored.reshape(-1, *self.row_shape)
        if len(stored) != rows:
            stored = stock.getitem(stored, slice(rows))
        if self.moves:
            stored = stored.reshape([split[axis] for axis in self.axes])
            stored = stored.transpose(sorted(range(len(split)), key=self.axes.__getitem__))
        return [stored.reshape(shape)]


class ToRows(_RowOrder, Eager):
    """The reverse."""

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        return [arrays[0].reshape(lengths.shape(self.split)).transpose(self.axes)]


@dataclass
class RowsInUse(Eager):
    """A view of a KV buffer. MLX does not know that a kernel writes into it, so that is queued before any reader."""

    length: int

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        return [arrays[0][:, :, : lengths(self.length)]]


@dataclass
class WriteOnHost(Eager):
    """The ``cpu`` backend's write into a KV buffer. It takes the buffer, the rows and their position."""

    def __call__(self, arrays: list[mx.array], lengths: Lengths) -> Sequence[mx.array]:
        buffer, rows, position = arrays
        reference.write_rows(buffer, rows, position.item())
        return [position]


def evaluate(node: Node, inputs: Sequence[mx.array], lengths: Lengths) -> mx.array:
    """Products and attention take their fast forms. The rest are as ``reference`` defines them."""
    attrs = node.attrs
    match node.op:
        case Op.INTEGER:
            return mx.array(lengths.integers[attrs["slot"]], mx.int32)
        case Op.SCALAR if sizes.counted_scalar(node):
            return mx.array(lengths(attrs["value"]), node.dtype)
        case Op.SCALAR if mx.issubdtype(node.dtype, mx.floating) and attrs["value"]:
            return on_device(attrs["value"], node.dtype)
        case Op.MATMUL:
            return inputs[0] @ inputs[1].swapaxes(-1, -2)
        case Op.QMM:
            return mx.quantized_matmul(*inputs, **attrs["format"].keywords).astype(node.dtype)
        case Op.GATHER_QMM:
            x, routes, *packed = inputs
            options = {"rhs_indices": routes, "transpose": attrs["transpose"], **attrs["format"].keywords}
            return mx.gather_qmm(x, *packed, **options).astype(node.dtype)
        case Op.DEQUANTIZE:
            return mx.dequantize(*inputs, dtype=node.dtype, **attrs["format"].keywords)
        case Op.ATTENTION:
            q, k, v, _, *rest = inputs
            mask = rest[0] if attrs["masked"] else "causal" if attrs["causal"] else None
            sinks = rest[-1] if attrs["sinks"] else None
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=attrs["scale"], mask=mask, sinks=sinks)
        case Op.TOP_K:
            count = node.shape[-1]
            order = mx.argpartition(inputs[0], -count if attrs["largest"] else count - 1, axis=-1)
            return order[..., -count:] if attrs["largest"] else order[..., :count]
        case Op.CAUSAL_MASK:
            queries = inputs[0] + mx.arange(lengths(TOKENS))[:, None]
            keys = mx.arange(lengths(node.shape[1]))
            seen = keys <= queries
            return seen & (keys > queries - attrs["window"]) if attrs["window"] else seen
        case Op.SLICE:
            attrs = attrs | {"starts": lengths.shape(attrs["starts"])}
    return reference.evaluate(replace(node, shape=lengths.shape(node.shape), attrs=attrs), inputs)
