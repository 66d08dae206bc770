"""Values that a block computes together, in shared memory: reductions, sorts, and whatever it reads many times.

A tile covers only the box that the block can reach, which the ranges of the reader's indices give.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

from backend_cuda.compiler.codegen import render
from backend_cuda.compiler.codegen.body import MAX_UNROLL, THREADS, Body, Stage
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, unflatten, variable
from backend_cuda.compiler.codegen.render import register_size, register_type
from backend_cuda.compiler.ir.analysis import reduced_length
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.runtime.launch import C_TYPES, ceil_div

Lanes = Callable[[Node], tuple[int, int]]
"""See :func:`lanes_for`."""


_LONGEST_WHOLE_AXIS = 1 << 16
"""Where every block reads the same part of an axis, a tile takes it all, for other readers. More would never fit."""


class Box(NamedTuple):
    origin: Coords
    extents: tuple[int, ...]
    shape: tuple[int, ...]

    def absolute(self, within: Coords) -> Coords:
        return tuple((o + i).clamped(size) for o, i, size in zip(self.origin, within, self.shape, strict=True))

    def within(self, coords: Coords) -> Coords:
        return tuple(i - o for i, o in zip(coords, self.origin, strict=True))

    def covers(self, coords: Coords) -> bool:
        axes = zip(self.within(coords), self.extents, self.shape, strict=True)
        return all(extent == size or 0 <= i.low <= i.high < extent for i, extent, size in axes)


class Tile(NamedTuple):
    box: Box
    c_type: str
    offset: int
    """In shared memory, in bytes."""
    stage: Stage


def read(body: Body, pointer: str, offset: Index, width: int) -> str:
    """Read one value, as part of an aligned vector if its neighbours' offsets differ only by constants."""
    width = gcd(width, *(factor for _, factor in offset.terms))
    if width == 1:
        return f"{pointer}[{offset}]"
    lane = offset.constant % width
    return f"{body.let('auto', f'load<{width}>({pointer} + {offset + -lane})')}.at[{lane}]"


def width_for(count: int, last: int) -> int:
    """Return how many neighbours a thread takes at once: as few as occupy the block, which keeps the code short."""
    return gcd(last, min(1 << (ceil_div(count, THREADS) - 1).bit_length(), 8))


def lanes_for(node: Node) -> tuple[int, int]:
    """Return the threads that share one row of a reduction, and how many neighbours each takes at once.

    Only the node decides, so that every block adds in the same order.
    """
    length, rows = reduced_length(node), prod(node.shape)
    max_lanes = 32 if rows > 512 or length <= 512 else THREADS
    if node.op == Op.MATMUL and rows == 16:  # LoRA's first factor then fits in the blocks that its product leaves free.
        max_lanes = min(max_lanes, THREADS // 2)
    width = gcd(
        length,
        8 if node.op == Op.MATMUL and rows > 512 else min(1 << (ceil_div(length, max_lanes) - 1).bit_length(), 8),
    )
    return min(1 << (length // width - 1).bit_length(), max_lanes), width


def _reach(coords: Coords, shape: tuple[int, ...], whole_rows: bool) -> Box:
    origin, extents = [], []
    for axis, (index, size) in enumerate(zip(coords, shape, strict=True)):
        base = Index(0, (term for term in index.terms if term[0].uniform))
        rest = index - base
        may_cut = base.terms or size > _LONGEST_WHOLE_AXIS
        partial = may_cut and rest.high - rest.low + 1 < size and not (whole_rows and axis == len(shape) - 1)
        origin.append(base + rest.low if partial else ZERO)
        extents.append(rest.high - rest.low + 1 if partial else size)
    return Box(tuple(origin), tuple(extents), shape)


class Tiles:
    def __init__(self, body: Body, at: Callable[[Node, Coords], str], lanes: Lanes) -> None:
        self._lanes = lanes
        self._body, self._at = body, at
        self._tiles: defaultdict[tuple[str, Node], list[Tile]] = defaultdict(list)

    def cached(self, node: Node, coords: Coords) -> str:
        """Return ``node[coords]``, from a copy of its rows."""
        tile, offset = self._find(
            "copy", node, coords, lambda box: self._fill(node, box, register_type(node.dtype), "{}")
        )
        return self._body.let(
            register_type(node.dtype), read(self._body, self._pointer(tile), offset, gcd(node.shape[-1], 4))
        )

    def stored(self, node: Node, coords: Coords) -> str:
        """Return a pointer to ``node[coords]``, in a copy of its rows that keeps their type."""
        tile, offset = self._find("stored", node, coords, lambda box: self._fill(node, box, C_TYPES[node.dtype], "{}"))
        return f"{self._pointer(tile)} + {offset}"

    def sorted(self, node: Node, coords: Coords) -> str:
        [x] = node.inputs
        if x.dtype.size == 8:
            raise Unsupported("a sort of 64-bit integers")

        def make(box: Box) -> Tile:
            keys, order = self._fill(x, box, "u32", "sort_key({})"), self._body.reserve(4 * prod(box.extents))
            with self._body.stage(keys.stage) as stage:
                sizes, end = f"{prod(box.extents[:-1])}, {x.shape[-1]}", node.attrs.get("end")
                function = f"argsort_ends<{sizes}, {end}>" if end else f"argsort_rows<{sizes}>"
                self._body.emit(f"{function}({self._pointer(keys)}, {self._body.shared_pointer('u32', order)});")
            return Tile(box, "u32", order, stage)

        tile, offset = self._find("sort", node, coords, make)
        return self._body.let("u32", f"{self._pointer(tile)}[{offset}]")

    def reduced(self, node: Node, coords: Coords, kind: str, term: Callable[[Coords, Index], str]) -> str:
        """Return the reduction of ``term(coords, i)``. Each warp leaves its own part, and the reader combines them."""
        body, combine, c_type = self._body, render.combine(kind), register_type(node.dtype)
        lanes, width = self._lanes(node)
        parts, runs = ceil_div(lanes, 32), reduced_length(node) // width

        def make(box: Box) -> Tile:
            rows = prod(box.extents)
            offset = body.reserve(register_size(node.dtype) * rows * parts)
            busy = ceil_div(rows * lanes, 32) * 32
            head = f'_Pragma("unroll 1") for (u32 slot = {body.thread(busy)}; slot < {busy}; slot += {THREADS})'
            with body.stage() as stage, body.scope(head):
                row = divmod(variable("slot", busy), lanes)[0]
                at = box.absolute(unflatten(row.clamped(rows), box.extents))
                body.emit(f"{c_type} total = {render.identity(kind, node.dtype)};")
                turns = ceil_div(runs, lanes)
                unroll = min(turns, MAX_UNROLL)
                with body.scope(
                    f'_Pragma("unroll {unroll}") for (u32 turn = 0, run = slot % {lanes}; turn < {turns}; '
                    f"++turn, run += {lanes}) if ({runs % lanes} == 0 || run < {runs})"
                ):
                    terms = [term(at, variable("run", runs) * width + i) for i in range(width)]
                    body.emit(f"total = {combine}(total, {_combined(combine, terms)});")
                in_warp, pointer = min(lanes, 32), body.shared_pointer(c_type, offset)
                body.emit(
                    f"total = warp_reduce<{in_warp}>(total, {combine});",
                    f"if (slot % {in_warp} == 0 && {row} < {rows}) {pointer}[slot / {in_warp}] = total;",
                )
            return Tile(box, c_type, offset, stage)

        tile, offset = self._find("reduce", node, coords, make)
        pointer = self._pointer(tile)
        return _combined(combine, [read(body, pointer, offset * parts + i, min(parts, 4)) for i in range(parts)])

    def _pointer(self, tile: Tile) -> str:
        return self._body.shared_pointer(tile.c_type, tile.offset)

    def _find(self, kind: str, node: Node, coords: Coords, make: Callable[[Box], Tile]) -> tuple[Tile, Index]:
        tiles = self._tiles[kind, node]
        tile = next((each for each in tiles if each.box.covers(coords)), None)
        if tile is None:
            tiles.append(tile := make(_reach(coords, node.shape, whole_rows=kind != "reduce")))
        self._body.current.after.append(tile.stage)
        return tile, flatten(tile.box.within(coords), tile.box.extents)

    def _fill(self, node: Node, box: Box, c_type: str, pattern: str) -> Tile:
        count = prod(box.extents)
        offset = self._body.reserve(count * max(register_size(node.dtype), 4))
        with self._body.stage() as stage, self._body.loop(box.extents, width_for(count, box.extents[-1])) as neighbours:
            values = [pattern.format(self._at(node, box.absolute(coords))) for coords in neighbours]
            self._body.store(
                self._body.shared_pointer(c_type, offset), c_type, flatten(neighbours[0], box.extents), values
            )
        return Tile(box, c_type, offset, stage)


def _combined(combine: str, terms: Sequence[str]) -> str:
    return reduce(lambda total, term: f"{combine}({total}, {term})", terms)
