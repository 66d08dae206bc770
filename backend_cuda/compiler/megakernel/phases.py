"""Write each kind of phase: a kernel of ``kernels/megakernel/`` or a plain loop, fed by generated code."""

from collections.abc import Callable, Sequence
from math import gcd

from backend_cuda.compiler.codegen.body import THREADS
from backend_cuda.compiler.codegen.index import ZERO, Coords, flatten, variable
from backend_cuda.compiler.codegen.render import converted
from backend_cuda.compiler.codegen.tiles import lanes_for
from backend_cuda.compiler.codegen.values import replaced
from backend_cuda.compiler.ir.analysis import reduced_length, size
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.megakernel import attention, gemv
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.experts.store import COPYING_BLOCKS
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu

RESIDENT = 2
"""Blocks on each multiprocessor."""


def write(body: PhaseBody, gpu: Gpu, share: int) -> None:
    """Write the phase. A product spreads over about ``share`` blocks."""
    values, root = PhaseValues(body), body.phase.root
    if root.op == Op.GEMV:
        gemv.write(body, values, root, share, gpu.shared_bytes // RESIDENT)
    elif root.op == Op.GROUPS:
        gemv.write_groups(body, values, root)
    elif root.op == Op.ATTENTION:
        attention.write(body, values, root, RESIDENT * gpu.processors, gpu)
    elif root.op == Op.DELTA_STATE:
        _delta(body, values, root)
    elif root.op == Op.ASSIGN:
        _assign(body, values, root)
    elif root.op == Op.FILL:
        _fill(body, values, root)
    elif root.op == Op.CACHE_WRITE:
        _cache_write(body, values, root)
    else:
        _plain(body, values, root, gpu)


def _tile(shape: Sequence[int], count: int) -> list[int]:
    """Return a box of at most ``count`` elements that is contiguous in ``shape``."""
    extents = []
    for length in reversed(shape):
        extents.append(min(length, max(count, 1)))
        count = count // length
    return extents[::-1]


def _each_block(body: PhaseBody, shape: Sequence[int], extents: Sequence[int]) -> Callable[[Coords], Coords]:
    """Give each block a box of ``shape``, and return the function that gives an element's coordinates."""
    corner = body.spread([ceil_div(length, extent) for length, extent in zip(shape, extents, strict=True)])
    return lambda within: tuple(c * extent + i for c, extent, i in zip(corner, extents, within, strict=True))


def _plain(body: PhaseBody, values: PhaseValues, root: Node, gpu: Gpu) -> None:
    shape = root.shape
    if reduced_length(root):
        rows = THREADS // lanes_for(root)[0]
        turns = min(ceil_div(size(root), rows * RESIDENT * gpu.processors), 16)
        extents, width = _tile(shape, rows * turns), 1
    elif root.op == Op.ARGSORT:
        extents, width = [*[1] * (len(shape) - 1), shape[-1]], 1
    else:
        width = gcd(shape[-1], 8) if size(root) > 32 * THREADS else 1
        extents = _tile(shape, THREADS * width)
    placed = _each_block(body, shape, extents)
    with body.stage(), body.loop(extents, width) as offsets, body.inside(placed(offsets[0]), shape):
        values.store_all([placed(each) for each in offsets])


def _cache_write(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    buffer, row, position, _ = root.inputs
    extents = _tile(row.shape, THREADS)
    placed = _each_block(body, row.shape, extents)
    with body.stage(), body.loop(extents) as [offset], body.inside(coords := placed(offset), row.shape):
        capacity = values.capacity(buffer)
        at = variable(body.let("u32", f"wrap({values.at(position, ())} + {coords[2]}, {capacity})"), buffer.shape[2])
        offset_in_buffer = values.cache_offset(root, replaced(coords, 2, at))
        body.store(
            values.pointer(buffer, constant=False), C_TYPES[row.dtype], offset_in_buffer, [values.at(row, coords)]
        )


def _assign(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    experts, layer, *after = root.inputs
    with body.stage():
        for node in after:
            values.at(node, (ZERO,) * len(node.shape))  # Reading it is what makes the step wait for it.
        arguments = f"*global_pointer<const Layer>({values.address(layer)}), {values.tiles.stored(experts, (ZERO,))}"
        body.emit(f"if (threadIdx.x < 32) assign_slots({arguments}, {size(root)}, {values.pointer(root, False)});")


def _fill(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    tickets, layer = root.inputs
    [block] = body.spread([COPYING_BLOCKS])
    with body.stage():
        arguments = f"*global_pointer<const Layer>({values.address(layer)}), {values.pointer(tickets)}"
        body.emit(f"fill_slots({arguments}, {size(root)}, {block}, {COPYING_BLOCKS});")
        with body.scope(f"if ({block} == 0)"), body.loop(root.shape) as [coords]:
            body.store(values.pointer(root, False), "u32", coords[0], [f"{values.at(tickets, coords)} & ~MISSED"])


def _delta(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    q, k, v, decay, beta, state = root.inputs
    batch, heads, dv, dk = root.shape
    if dk > 512:
        raise Unsupported("a delta rule with keys wider than 512")
    each = 2 if dk <= 128 and dv > 16 else 1  # Rows that a thread keeps.
    sequence, head, part = body.spread([batch, heads, ceil_div(dv, 16 * each)])
    lane, own = variable("(threadIdx.x % 16)", 16), variable("(threadIdx.x / 16)", 16)
    keys = [lane * 4 + (i // 4 * 64 + i % 4) for i in range(ceil_div(dk, 64) * 4)]
    rows = [(sequence, head, (part * 16 + own) * each + r) for r in range(each)]

    def padded(read: Callable[[Node, Coords], str], node: Node, outer: Coords) -> str:
        texts = [read(node, (*outer, key.clamped(dk))) for key in keys]
        return ", ".join(
            x if key.high < dk else f"{key} < {dk}u ? {x} : 0.0f" for key, x in zip(keys, texts, strict=True)
        )

    def within(row: Coords) -> Coords:
        return (*row[:2], row[2].clamped(dv))

    with body.stage(inline=True) as start:
        loaded = ", ".join([padded(values.at, state, within(row)) for row in rows])
        body.emit(f"DeltaRows<{dk}, {each}> rows{{{{{loaded}}}}};")
    body.prefetched.pop(state, None)
    with body.stage(start, inline=True):
        for name, node in (("q", q), ("k", k), ("decay", decay)):
            body.emit(f"const float {name}[] = {{{padded(values.tiles.cached, node, (sequence, head))}}};")
        strength = values.tiles.cached(Node(Op.RESHAPE, (beta,), (batch, heads, 1), beta.dtype), (sequence, head, ZERO))
        own_v = ", ".join([values.tiles.cached(v, within(row)) for row in rows])
        body.emit(
            f"const float v[] = {{{own_v}}};", f"float out[{each}];", f"rows.step(q, k, decay, v, {strength}, out);"
        )
        for r, row in enumerate(rows):
            out = body.let("float", f"warp_reduce<16>(out[{r}], Sum{{}})")
            with body.inside(row, v.shape):
                for node in body.phase.epilogue:
                    with body.scope("if (threadIdx.x % 16 == 0)"):
                        pointer = values.pointer(node, constant=False)
                        body.store(pointer, C_TYPES[node.dtype], flatten(row, v.shape), [converted(out, node.dtype)])
                width = gcd(dk, 4)
                for i in range(0, len(keys), width):
                    with body.inside([keys[i]], [dk]):
                        updated = [f"rows.state[{r}][{i + j}]" for j in range(width)]
                        offset = flatten((*row, keys[i]), root.shape)
                        body.store(values.pointer(root, constant=False), C_TYPES[root.dtype], offset, updated)
