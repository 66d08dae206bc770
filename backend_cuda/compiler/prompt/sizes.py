"""The sizes in a prompt's graph that stand for the number of tokens, or for the rows in a KV cache."""

from collections.abc import Collection, Sequence
from math import inf, isclose, prod

import mlx.core as mx

from backend_cuda.compiler.frontend import kv_axis, token_axis
from backend_cuda.compiler.frontend.token_axis import MAX_EXTRA, SEQUENCES, TOKENS, Size
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk

BATCH_TOKENS = 1
"""The integer that counts the tokens of each sequence in a batch."""

_TAKE_ANY_LENGTH = (Op.ATTENTION, Op.DELTA_SCAN, Op.KV_APPEND, Op.MATMUL, Op.RESULT, Op.TOP_K)
_MAX_LISTED = 8  # Constant arrays up to this size may have been written out by the model, as in ``mx.array([B, L])``.
_ROUNDING = 2**-7  # Of bfloat16.


def varies(size: int) -> bool:
    return size in kv_axis.SIZES or token_axis.parse(size) is not None


def varying_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size > MAX_EXTRA and varies(size)]


def is_as_long_as_a_cache(node: Node) -> bool:
    return any(size in kv_axis.SIZES for size in node.shape)


def token_axis_of(node: Node) -> int | None:
    """Return the axis that has a fixed number of rows for each token, if it is the only one that varies."""
    axes = varying_axes(node)
    return axes[0] if len(axes) == 1 and node.shape[axes[0]] % TOKENS == 0 else None


def rows_per_token(node: Node) -> int:
    axis = token_axis_of(node)
    assert axis is not None
    return node.shape[axis] // TOKENS


def row_shape(node: Node) -> tuple[int, ...]:
    """Return the shape without its token axis."""
    axis = token_axis_of(node)
    return tuple(size for i, size in enumerate(node.shape) if i != axis)


def same_rows(node: Node) -> Node:
    """Look through the layout ops that move nothing, given that arrays are stored with their token axis first."""
    while node.op in (Op.RESHAPE, Op.TRANSPOSE):
        source = node.inputs[0]
        axis, source_axis = token_axis_of(node), token_axis_of(source)
        if axis is None or source_axis is None:
            break
        if node.op == Op.TRANSPOSE:
            others = [each for each in node.attrs["axes"] if each != source_axis and source.shape[each] > 1]
            keeps_order = others == sorted(others)
        else:
            before, source_before = prod(node.shape[:axis]), prod(source.shape[:source_axis])
            keeps_order = before == source_before and (before == 1 or node.shape[axis] == source.shape[source_axis])
        if not keeps_order:
            break
        node = source
    return node


def counted_scalar(node: Node) -> Size | None:
    """Return how a ``scalar`` depends on the tokens. MLX makes one of an index such as -1."""
    is_integer = node.op == Op.SCALAR and mx.issubdtype(node.dtype, mx.integer)
    return token_axis.parse(node.attrs["value"]) if is_integer else None


class Lengths:
    """The real sizes at one call. ``integers`` are the tokens, and then each KV group's offset and first new row.

    Kernels get a batch's rows first, and its tokens at ``BATCH_TOKENS``.
    """

    def __init__(self, integers: Sequence[int], sequences: int = 1) -> None:
        self.tokens, self.sequences = integers[0], sequences
        self.integers = integers if sequences == 1 else [sequences * self.tokens, self.tokens]

    def __call__(self, size: int) -> int:
        if size < SEQUENCES:
            return size
        if self.sequences > 1 and size % SEQUENCES == 0:
            return self.sequences * self(size // SEQUENCES)
        if size in kv_axis.SIZES:
            return self.integers[2 + 2 * kv_axis.SIZES.index(size)] + self.tokens
        counted = token_axis.parse(size)
        return counted.at(self.tokens) if counted else size

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self, sizes))


def check_sizes(outputs: Sequence[Node], states: Sequence[Node], results: Sequence[Node]) -> int:
    """Raise ``Unsupported`` unless each node is right with the real sizes put in. Return the fewest tokens for that."""
    if any(map(varying_axes, states)):
        raise Unsupported("a recurrent state that grows with the tokens")
    if any(map(is_as_long_as_a_cache, results)):
        raise Unsupported("a result as long as a cache")
    fewest = 1
    for node in walk(outputs):
        if node.op == Op.WEIGHT and varying_axes(node):
            raise Unsupported("an array that is as long as the prompt, yet is not made from it")
        if node.op == Op.CALL:
            _check_call(node)
        elif any(map(varying_axes, node.inputs)) and not _takes_any_length(node):
            raise Unsupported(f"{node.op} along the tokens or a cache")
        fewest = max(fewest, _fewest_tokens(node))
    return fewest


def check_constants(outputs: Sequence[Node], sizes: Collection[float]) -> None:
    """Raise ``Unsupported`` if the model has made a number of one of the traced ``sizes``, as in ``x * len``."""
    nodes = walk(outputs)
    if any(node.op == Op.REDUCE and node.inputs[0].shape[-1] == TOKENS for node in nodes):
        sizes = {*sizes, TOKENS, 1 / TOKENS, mx.array(1 / TOKENS, mx.float16).item()}  # Of a mean or a variance.
    for node in nodes:
        if node.op == Op.SCALAR and not counted_scalar(node):
            values = [node.attrs["value"]]
        elif node.op == Op.WEIGHT and prod(node.shape) <= _MAX_LISTED and node.dtype != mx.complex64:
            values = node.attrs["array"].flatten().tolist()
        else:
            continue
        overflowed = node.dtype == mx.float16 and inf in values
        if overflowed or any(isclose(value, size, rel_tol=_ROUNDING) for value in values for size in sizes):
            raise Unsupported("the model computes with the number of tokens as a value")


def _check_call(node: Node) -> None:
    if not node.attrs["any_length"] and any(map(varying_axes, (node, *node.inputs))):
        raise Unsupported(f"{node.attrs['name']}, whose launch has a fixed size")
    if node.inputs and len(varying_axes(node)) < len(varying_axes(node.inputs[0])):
        raise Unsupported(f"{node.attrs['name']}, whose result has a part of the tokens")


def _takes_any_length(node: Node) -> bool:
    """Other ops may have the traced size built in. So has a mean, which :func:`check_constants` finds."""
    source = node.inputs[0]
    if node.op in _TAKE_ANY_LENGTH:
        return True
    if node.op == Op.REDUCE:
        return "softmax" in node.attrs or source.shape[-1] == TOKENS or not varies(source.shape[-1])
    if any(map(is_as_long_as_a_cache, node.inputs)):
        return node.op == Op.PUT_ALONG or kv_axis.keeps_rows(node, kv_axis.SIZES)
    if node.op == Op.SLICE:
        axes = [(node.attrs["starts"][i], node.attrs["steps"][i], node.shape[i]) for i in varying_axes(source)]
        return all(step == 1 and _is_near_an_end(start) and _is_near_an_end(size) for start, step, size in axes)
    if node.op in (Op.RESHAPE, Op.CONCATENATE):
        return len(varying_axes(node)) == max(len(varying_axes(each)) for each in node.inputs)
    return True


def _is_near_an_end(size: int) -> bool:
    return size <= MAX_EXTRA or varies(size)


def _fewest_tokens(node: Node) -> int:
    """No axis may be empty, and no slice may reach past the real tokens."""
    counted = filter(None, map(token_axis.parse, node.shape))
    needs = [1 - size.extra for size in counted]
    if index := counted_scalar(node):
        needs.append(-index.extra)
    for axis in varying_axes(node.inputs[0]) if node.op == Op.SLICE else ():
        whole, start = token_axis.parse(node.inputs[0].shape[axis]), node.attrs["starts"][axis]
        if from_the_end := token_axis.parse(start):
            needs.append(-from_the_end.extra)
        elif whole and not varies(node.shape[axis]):
            needs.append(start + node.shape[axis] - whole.extra)
    return max(needs, default=1)
