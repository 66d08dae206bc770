"""Generate the kernels between a prompt's products: norms, RoPE, convolutions, routing, residuals and cache writes.

A block computes all that one token needs. Its operands have their token axis first, so no stride depends on the number
of tokens, and one source serves every length. Results that have no token axis get a plain grid.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.compiler.codegen.body import THREADS, Body
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, unflatten, variable
from backend_cuda.compiler.codegen.tiles import read, width_for
from backend_cuda.compiler.codegen.values import Values
from backend_cuda.compiler.frontend import token_axis
from backend_cuda.compiler.ir.analysis import reduced_length, size
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.compiler.prompt import sizes
from backend_cuda.ops.gemm import Gemm
from backend_cuda.runtime.launch import C_TYPES, Kernel, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning.prompt import MIN_LANES

VECTOR_BYTES = 16
MAX_WIDTH = 8
"""The neighbours that a thread takes at once."""

_kernel = lru_cache(1024)(Kernel)  # A kernel keeps its image.


class Operand(NamedTuple):
    """Where a kernel finds a node that it loads."""

    parameter: int
    pitch: int
    """Elements from one row of the token axis to the next."""
    column: int = 0
    is_aligned: bool = True
    split_by: Gemm | None = None
    """The GEMM that made it, if that may have left partial sums."""
    is_batched: bool = False
    """Whether each sequence has its own."""


class Order(Enum):
    """How a row is stored. ``gemm/interleave.cuh`` describes the second, and ``HiLoSplit`` makes the last two."""

    PLAIN = auto()
    INTERLEAVED = auto()
    PARTS = auto()
    SCALE = auto()

    def of(self, node: Node) -> Node:
        """Return a node with the shape and the type of what is stored."""
        if self == Order.PARTS:
            return replace(node, shape=(token_axis.TOKENS, 2, node.shape[-1]), dtype=mx.float16)
        return replace(node, shape=(token_axis.TOKENS,)) if self == Order.SCALE else node


class Source(NamedTuple):
    """What a row kernel computes. It has an output for each order of each ``stored`` node."""

    stored: Mapping[Node, Sequence[Order]]
    appends: Sequence[Node]
    operands: Mapping[Node, Operand]
    shared: Collection[Node]
    """Values that several stages read, and so are kept in shared memory."""
    tokens_slot: int
    """The integer that counts a sequence's tokens."""
    is_batch: bool
    """Whether it is all done for each sequence."""


@dataclass(frozen=True)
class RowKernel:
    """It takes the integers, the operands and the KV buffers. ``blocks`` is ``None`` for one block a token."""

    text: str
    outputs: tuple[tuple[int | None, tuple[int, ...], mx.Dtype], ...]
    """The rows for each token, the shape of a row and the type."""
    partials: tuple[tuple[int, Gemm], ...]
    """The operands that may be partial sums."""
    buffers: int
    blocks: int | None
    shared_bytes: int
    is_batch: bool

    def kernel(self, max_tokens: int, gpu: Gpu) -> Kernel:
        """Buckets share a kernel if their GEMMs split K alike."""
        splits = [f"constexpr int SPLITS{i} = {gemm.bind(max_tokens, gpu).splits};" for i, gemm in self.partials]
        return _kernel("prompt", "\n".join([*splits, self.text]), gpu)

    def launch(self, kernel: Kernel, max_tokens: int, max_sequences: int, arrays: Sequence[mx.array]) -> list[mx.array]:
        """``max_tokens`` counts those of all sequences."""
        copies = (max_sequences,) if self.is_batch else ()
        scalars = [max_tokens * gemm.per_token for _, gemm in self.partials]
        scalars += [buffer.shape[2] for buffer in arrays[len(arrays) - self.buffers :]]
        return kernel(
            arrays,
            [(*copies, *shape) if rows is None else (rows * max_tokens, *shape) for rows, shape, _ in self.outputs],
            [dtype for _, _, dtype in self.outputs],
            scalars,
            blocks=(self.blocks, *copies) if self.blocks else (max_tokens,),
            threads=THREADS,
            shared=self.shared_bytes,
        )


def generate(source: Source, gpu: Gpu) -> RowKernel:
    body = Body()
    values = _RowValues(body, source)
    stored, appends = list[Node](), source.appends
    is_fixed = any(not sizes.varying_axes(node) for node in source.stored)
    for node, orders in source.stored.items():
        pointers = {order: f"out{len(stored) + i}" for i, order in enumerate(orders)}
        stored += [order.of(node) for order in orders]
        if is_fixed:
            _store_fixed(values, node, pointers[Order.PLAIN])
        else:
            _store_rows(values, node, pointers)
    for number, node in enumerate(appends):
        _append(values, node, number)
    if body.shared_bytes > gpu.shared_bytes // 2 and source.shared:
        return generate(source._replace(shared=()), gpu)
    if body.shared_bytes > gpu.shared_bytes:
        raise Unsupported("a sort or reduction too large for shared memory")
    outputs = [(None if is_fixed else sizes.rows_per_token(node), sizes.row_shape(node), node.dtype) for node in stored]
    outputs = outputs or [(None, (VECTOR_BYTES,), mx.uint8)]  # MLX needs an output, and later launches wait for it.
    inputs = {operand.parameter: (node, operand) for node, operand in source.operands.items()}
    operands = [inputs[i] for i in range(len(inputs))]
    start = _start_of_sequence(operands, stored, is_fixed) if source.is_batch else _start(source.tokens_slot, is_fixed)
    text = _text(body, operands, appends, [each[2] for each in outputs], start)
    partials = tuple((i, gemm) for i in range(len(inputs)) if (gemm := inputs[i][1].split_by))
    blocks = body.blocks if is_fixed else None
    return RowKernel(text, tuple(outputs), partials, len(appends), blocks, body.shared_bytes, source.is_batch)


def _start(tokens_slot: int, is_fixed: bool) -> list[str]:
    lines = [f"const u32 block = blockIdx.x, tokens = integers[{tokens_slot}];", "follow_earlier_kernels();"]
    return lines if is_fixed else [*lines, "if (block >= tokens) return;"]


def _start_of_sequence(inputs: Sequence[tuple[Node, Operand]], stored: Sequence[Node], is_fixed: bool) -> list[str]:
    """Move each pointer to the block's sequence. The rest of the kernel then knows of no other."""

    def moved(pointer: str, node: Node, pitch: int) -> str:
        rows = f"tokens * {sizes.rows_per_token(node)}" if sizes.varying_axes(node) else "1"
        return f"{pointer} = {pointer} + u64(sequence) * {rows} * {pitch};"

    place = "blockIdx.y, block = blockIdx.x" if is_fixed else "blockIdx.x / tokens, block = blockIdx.x % tokens"
    return [
        f"const u32 rows = integers[0], tokens = integers[{sizes.BATCH_TOKENS}], sequence = {place};",
        "follow_earlier_kernels();",
        "if (sequence * tokens >= rows) return;",
        *(moved(f"in{i}", node, operand.pitch) for i, (node, operand) in enumerate(inputs) if operand.is_batched),
        *(moved(f"out{i}", node, prod(sizes.row_shape(node))) for i, node in enumerate(stored)),
    ]


def _text(
    body: Body,
    inputs: Sequence[tuple[Node, Operand]],
    appends: Sequence[Node],
    outputs: Sequence[mx.Dtype],
    start: Sequence[str],
) -> str:
    pointers, scalars, partials = ["const int* __restrict__ integers"], [], []
    for i, (node, operand) in enumerate(inputs):
        c_type = C_TYPES[node.dtype]
        if operand.split_by:
            pointers.append(f"const void* __restrict__ sums{i}")
            scalars.append(f"int rows{i}")
            partials.append(f"Partials<{c_type}, SPLITS{i}> in{i}{{sums{i}, u64(rows{i}) * {operand.pitch}}};")
        else:
            pointers.append(f"const {c_type}* __restrict__ in{i}")
    for i, node in enumerate(appends):
        pointers.append(f"{C_TYPES[node.dtype]}* __restrict__ buffer{i}")
        scalars.append(f"int capacity{i}")
    pointers += [f"{C_TYPES[dtype]}* __restrict__ out{i}" for i, dtype in enumerate(outputs)]
    lines = [
        '#include "gemm/interleave.cuh"',
        '#include "gemm/split.cuh"',
        '#include "generated/partials.cuh"',
        '#include "generated/sort.cuh"',
        f'extern "C" __global__ void __launch_bounds__(THREADS) KERNEL({", ".join(pointers + scalars)}) {{',
        *partials,
        *start,
        body.text(),
        "}",
    ]
    return "\n".join(lines)


_TOKEN = variable("block", token_axis.TOKENS, uniform=True)
_TOKENS = variable("tokens", token_axis.TOKENS + 1, uniform=True)


def _each_run(values: Values, node: Node, store: Callable[[Index, Coords, list[str]], None], width: int = 0) -> None:
    """Compute the token's part of a node. ``store`` gets a row, the coordinates in it, and neighbouring values."""
    body, axis = values.body, sizes.token_axis_of(node)
    assert axis is not None
    rows, shape = sizes.rows_per_token(node), sizes.row_shape(node)
    width = width or (width_for(rows * prod(shape), shape[-1]) if shape else 1)
    with body.stage(), body.loop((rows, *shape), width) as run:
        row = _TOKEN * rows + run[0][0]
        texts = [values.at(node, (*within[:axis], row, *within[axis:])) for _, *within in run]
        store(row, run[0][1:], texts)


def _store_rows(values: Values, node: Node, pointers: Mapping[Order, str]) -> None:
    body, shape, c_type = values.body, sizes.row_shape(node), C_TYPES[node.dtype]
    b = Builder()
    largest = b.reduce("max", b.map("abs", node)) if Order.PARTS in pointers else node
    at_largest = tuple(_TOKEN if size == token_axis.TOKENS else ZERO for size in node.shape)

    def store(row: Index, coords: Coords, texts: list[str]) -> None:
        column = flatten(coords, shape)
        for order, pointer in pointers.items():
            start = f"{pointer} + u64({row}) * {prod(shape)}"
            if order == Order.INTERLEAVED:
                body.emit(f"store_interleaved<{c_type}>({start}, {column}, {{{{{', '.join(texts)}}}}});")
            elif order == Order.PLAIN:
                body.store(start, c_type, column, texts)
        if Order.PARTS in pointers:
            splitter = body.let("Splitter", f"Splitter({values.at(largest, at_largest)})")
            to, run = f"{pointers[Order.PARTS]} + u64({row}) * {2 * shape[-1]} + {column}", ", ".join(texts)
            body.emit(f"{splitter}.store_run<{len(texts)}>({{{{{run}}}}}, {to}, {shape[-1]});")
            body.emit(f"if ({column} == 0) {pointers[Order.SCALE]}[{row}] = {splitter}.scale();")

    _each_run(values, node, store, MAX_WIDTH if Order.INTERLEAVED in pointers else 0)


def _append(values: Values, node: Node, number: int) -> None:
    rows, position = node.inputs

    def store(token: Index, coords: Coords, texts: list[str]) -> None:
        _, head, column = coords
        row = f"(u64({head}) * capacity{number} + {values.at(position, ())} + {token})"
        values.body.store(f"buffer{number} + {row} * {node.shape[3]}", C_TYPES[node.dtype], column, texts)

    _each_run(values, rows, store)


def _store_fixed(values: Values, node: Node, pointer: str) -> None:
    body, width = values.body, gcd(*node.shape[-1:], MAX_WIDTH) if node.shape else 1
    runs = size(node) // width
    body.blocks = max(body.blocks, ceil_div(runs, THREADS))
    with body.stage(), body.scope(f"if (const u32 run = block * THREADS + threadIdx.x; run < {runs})"):
        first = variable("run", runs) * width
        texts = [values.at(node, unflatten(first + i, node.shape)) for i in range(width)]
        body.store(pointer, C_TYPES[node.dtype], first, texts)


def _lanes(node: Node) -> tuple[int, int]:
    """Spread the rows that one token reduces over the block."""
    length = reduced_length(node)
    rows = size(node) // token_axis.TOKENS if sizes.varying_axes(node) else size(node)
    width = width_for(rows * length, length)
    available = max(THREADS >> (rows - 1).bit_length(), MIN_LANES)
    return min(1 << (length // width - 1).bit_length(), available), width


class _RowValues(Values):
    def __init__(self, body: Body, source: Source) -> None:
        super().__init__(body, _lanes)
        self._operands, self._shared = source.operands, set(source.shared)

    def at(self, node: Node, coords: Coords) -> str:
        if node not in self._shared:
            return super().at(node, coords)
        self._shared.remove(node)  # The stage that fills the tile computes it.
        value = self.tiles.cached(node, coords)
        self._shared.add(node)
        return value

    def is_loaded(self, node: Node) -> bool:
        return node in self._operands

    def pointer(self, node: Node, constant: bool = True) -> str:
        return f"in{self._operands[node].parameter}"

    def integer(self, node: Node) -> str:
        return f"integers[{node.attrs['slot']}]"

    def load(self, node: Node, coords: Coords) -> str:
        operand, axis, shape = self._operands[node], sizes.token_axis_of(node), sizes.row_shape(node)
        if prod(shape) >= 2**32:
            raise Unsupported("an unquantized array of over 2^32 elements")
        pointer = self.pointer(node)
        if axis is not None:
            pointer = self.body.let("auto", f"{pointer} + (u64({coords[axis]}) * {operand.pitch} + {operand.column})")
            coords = (*coords[:axis], *coords[axis + 1 :])
        width = gcd(operand.pitch, operand.column, MAX_WIDTH, VECTOR_BYTES // node.dtype.size)
        return self._let(node, read(self.body, pointer, flatten(coords, shape), width if operand.is_aligned else 1))

    def _scalar(self, node: Node, coords: Coords) -> str:
        if counted := sizes.counted_scalar(node):
            return self._let(node, str(_TOKENS * counted.factor + counted.extra))
        return super()._scalar(node, coords)

    def slice_start(self, start: int) -> Index | int:
        from_the_end = token_axis.parse(start)
        return _TOKENS + from_the_end.extra if from_the_end else start
