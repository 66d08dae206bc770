"""Write each kind of phase: a kernel of ``kernels/chain/`` or a plain loop, fed by generated code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd

from backend_cuda.experts.store import COPYING_BLOCKS
from backend_cuda.ops import plan as planner
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step.chain import attention, index
from backend_cuda.step.chain.body import THREADS, WARPS, Body
from backend_cuda.step.chain.index import ZERO, Index, Place, flatten, variable
from backend_cuda.step.chain.schedule import STAGED_BYTES, reduced_length, size
from backend_cuda.step.chain.tiles import lanes_for, width_for
from backend_cuda.step.chain.values import Values, replaced
from backend_cuda.step.graph import Node, Unsupported
from backend_cuda.step.spelling import converted

RESIDENT = 2
"""Blocks on each multiprocessor."""

_SPARE_BYTES = 4096  # Of shared memory, for a block's arguments and a product's epilogue.


def write(body: Body, gpu: Gpu, share: int) -> None:
    """Write the phase. A product spreads over about ``share`` blocks."""
    values, root = Values(body), body.phase.root
    if root.op == "matvec":
        _matvec(body, values, root, gpu, share)
    elif root.op == "attention":
        attention.write(body, values, root, RESIDENT * gpu.processors, gpu)
    elif root.op == "delta_state":
        _delta(body, values, root)
    elif root.op == "assign":
        _assign(body, values, root)
    elif root.op == "fill":
        _fill(body, values, root)
    elif root.op == "cache_write":
        _cache_write(body, values, root)
    else:
        _plain(body, values, root, gpu)


def _store_all(body: Body, values: Values, places: Sequence[Place]) -> None:
    """Store what the phase keeps, at the root's ``places``. An epilogue keeps each element's position."""
    root = body.phase.root
    own = {root: [values.at(root, place) for place in places]}
    for node in body.phase.epilogue:
        for i, place in enumerate(places):
            at = index.reshape(place, root.shape, node.shape)
            for each in filter(own.__contains__, node.inputs):
                body.current.known[each, index.reshape(at, node.shape, each.shape)] = own[each][i]
            own.setdefault(node, []).append(values.at(node, at))
    for node in body.phase.stores:
        body.store(values.pointer(node, constant=False), C_TYPES[node.dtype], flatten(places[0], root.shape), own[node])


def _tile(shape: Sequence[int], count: int) -> list[int]:
    """Return a box of at most ``count`` elements that is contiguous in ``shape``."""
    extents = []
    for length in reversed(shape):
        extents.append(min(length, max(count, 1)))
        count = count // length
    return extents[::-1]


def _each_block(body: Body, shape: Sequence[int], extents: Sequence[int]) -> Callable[[Place], Place]:
    """Give each block a box of ``shape``, and return the function that places it."""
    corner = body.spread([ceil_div(length, extent) for length, extent in zip(shape, extents, strict=True)])
    return lambda within: tuple(c * extent + i for c, extent, i in zip(corner, extents, within, strict=True))


def _plain(body: Body, values: Values, root: Node, gpu: Gpu) -> None:
    shape = root.shape
    if reduced_length(root):
        rows = THREADS // lanes_for(root)[0]
        turns = min(ceil_div(size(root), rows * RESIDENT * gpu.processors), 16)
        extents, width = _tile(shape, rows * turns), 1
    elif root.op == "argsort":
        extents, width = [*[1] * (len(shape) - 1), shape[-1]], 1
    else:
        width = gcd(shape[-1], 8) if size(root) > 32 * THREADS else 1
        extents = _tile(shape, THREADS * width)
    placed = _each_block(body, shape, extents)
    with body.step(), body.loop(extents, width) as offsets, body.inside(placed(offsets[0]), shape):
        _store_all(body, values, [placed(each) for each in offsets])


def _cache_write(body: Body, values: Values, root: Node) -> None:
    buffer, row, position = root.inputs
    extents = _tile(row.shape, THREADS)
    placed = _each_block(body, row.shape, extents)
    with body.step(), body.loop(extents) as [offset], body.inside(place := placed(offset), row.shape):
        capacity = f"argument({body.argument('capacity', buffer)})"
        at = variable(body.let("u32", f"wrap({values.at(position, ())}, {capacity})"), buffer.shape[2])
        offset_in_buffer = values.cache_offset(buffer, replaced(place, 2, at))
        body.store(
            values.pointer(buffer, constant=False), C_TYPES[row.dtype], offset_in_buffer, [values.at(row, place)]
        )


def _assign(body: Body, values: Values, root: Node) -> None:
    experts, layer, *after = root.inputs
    with body.step():
        for node in after:
            values.at(node, (ZERO,) * len(node.shape))  # Reading it is what makes the step wait for it.
        arguments = f"*global_pointer<const Layer>({values.address(layer)}), {values.tiles.stored(experts, (ZERO,))}"
        body.emit(f"if (threadIdx.x < 32) assign_slots({arguments}, {size(root)}, {values.pointer(root, False)});")


def _fill(body: Body, values: Values, root: Node) -> None:
    tickets, layer = root.inputs
    [block] = body.spread([COPYING_BLOCKS])
    with body.step():
        arguments = f"*global_pointer<const Layer>({values.address(layer)}), {values.pointer(tickets)}"
        body.emit(f"fill_slots({arguments}, {size(root)}, {block}, {COPYING_BLOCKS});")
        with body.scope(f"if ({block} == 0)"), body.loop(root.shape) as [place]:
            body.store(values.pointer(root, False), "u32", place[0], [f"{values.at(tickets, place)} & ~MISSED"])


def _paired_apart(at: Index) -> Index:
    """Return which activation goes to place ``at``. See ``Pairing`` in ``kernels/formats.cuh``."""
    unit, within = divmod(at, 8)
    pair, half = divmod(within, 2)
    return unit * 8 + half * 4 + pair


def _matvec(body: Body, values: Values, root: Node, gpu: Gpu, share: int) -> None:
    x, matrices, *packed = root.inputs
    (items, columns, k), (_, tokens, n), format = x.shape, root.shape, root.attrs["format"]
    plan, half = planner.share_rows(format, n, k, columns, share // items), C_TYPES[x.dtype]
    item, part = body.spread([items, ceil_div(n, plan.block_rows)])
    first, sums = part * plan.block_rows, body.reserve(planner.shared_bytes(plan, format))
    pairing = planner.pairing(format, x.dtype, root.dtype)

    is_staged = columns * k * x.dtype.size <= STAGED_BYTES
    pitch, staging = ceil_div(k, 64) * 64 + 32 if is_staged else k, []  # Two columns then lie in different banks.
    if is_staged:
        staged = body.reserve(2 * columns * pitch)
        with body.step() as step, body.loop((columns, k), width_for(columns * k, k)) as places:
            order = _paired_apart if pairing != "NEIGHBOURS" else lambda at: at
            activations = [values.at(x, (item, column, order(at))) for column, at in places]
            body.store(f"local<{half}>({staged})", half, flatten(places[0], (columns, pitch)), activations)
        staging.append(step)
    while not (is_staged or body.schedule.is_read(x, body.phase)):
        [x] = x.inputs

    with body.step(inline=True) as start:
        w, scales, *biases = map(values.address, packed)
        matrix = values.at(matrices, (item,))
        room = gpu.shared_bytes // RESIDENT - body.shared_bytes - _SPARE_BYTES
        stages = planner.with_stages(replace(plan, tiles=0), format, room).stages
        sizes = f"{k}, {columns}, {plan.rows}, {plan.depth}, {stages}"
        kind = f"Product<Matvec<{format}, {half}, {sizes}, {pairing}, {n % plan.rows == 0:d}>>"
        own_bytes = WARPS * stages * planner.slab_bytes(format, plan.rows, plan.depth) + 128
        shared = body.reserve(own_bytes, 128)
        body.emit(
            f"static_assert(sizeof({kind}) == {own_bytes});",
            f"{kind}::start({shared}, {w}, {scales}, {(*biases, scales)[0]}, {matrix} * {n} + {first}, "
            f"least({n} - int({first}), {plan.block_rows}), {plan.ways.bit_length() - 1});",
        )
    with body.step(start, *staging, inline=True) as product:
        source = staged if is_staged else f"{values.address(x)} + {item * (2 * columns * k)}"
        body.emit(f"{kind}::multiply<{pitch}, {int(is_staged)}>({shared}, {source}, {sums});")

    with body.step(product), body.loop((tokens, plan.block_rows)) as [(token, row)]:
        place, table = (item, token, first + row), f"Sums<{columns}, {plan.rows}>"
        ways = f"{plan.ways}, {min(plan.ways, ceil_div(k, plan.depth))}"
        with body.inside(place, root.shape):
            total = f"{table}::total<{root.attrs['terms']}>(local<{table}>({sums}), {ways}, {token}, {row})"
            values.assume(root, place, total)
            _store_all(body, values, [place])


def _delta(body: Body, values: Values, root: Node) -> None:
    q, k, v, decay, beta, state = root.inputs
    batch, heads, dv, dk = root.shape
    if dk > 512:
        raise Unsupported("a delta rule with keys wider than 512")
    each = 2 if dk <= 128 and dv > 16 else 1  # Rows that a thread keeps.
    sequence, head, part = body.spread([batch, heads, ceil_div(dv, 16 * each)])
    lane, own = variable("(threadIdx.x % 16)", 16), variable("(threadIdx.x / 16)", 16)
    keys = [lane * 4 + (i // 4 * 64 + i % 4) for i in range(ceil_div(dk, 64) * 4)]
    rows = [(sequence, head, (part * 16 + own) * each + r) for r in range(each)]

    def padded(read: Callable[[Node, Place], str], node: Node, outer: Place) -> str:
        texts = [read(node, (*outer, key.clamped(dk))) for key in keys]
        return ", ".join(
            x if key.high < dk else f"{key} < {dk}u ? {x} : 0.0f" for key, x in zip(keys, texts, strict=True)
        )

    def within(row: Place) -> Place:
        return (*row[:2], row[2].clamped(dv))

    with body.step(inline=True) as start:
        loaded = ", ".join([padded(values.at, state, within(row)) for row in rows])
        body.emit(f"DeltaRows<{dk}, {each}> rows{{{{{loaded}}}}};")
    body.early.pop(state, None)
    with body.step(start, inline=True):
        for name, node in (("q", q), ("k", k), ("decay", decay)):
            body.emit(f"const float {name}[] = {{{padded(values.tiles.cached, node, (sequence, head))}}};")
        strength = values.tiles.cached(Node("reshape", (beta,), (batch, heads, 1), beta.dtype), (sequence, head, ZERO))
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
