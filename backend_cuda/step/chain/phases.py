"""Write each kind of phase: a kernel of ``kernels/chain/`` or a plain loop, fed by generated code."""

from collections.abc import Callable, Sequence
from math import gcd

from backend_cuda.ops.plan import slab_bytes
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.step.chain import index
from backend_cuda.step.chain.body import THREADS, WARPS, Body
from backend_cuda.step.chain.index import ZERO, Index, Place, flatten, variable
from backend_cuda.step.chain.schedule import STAGED_BYTES, reduced_length, size
from backend_cuda.step.chain.spelling import converted, literal
from backend_cuda.step.chain.tiles import lanes_for, width_for
from backend_cuda.step.chain.values import Values, replaced
from backend_cuda.step.graph import Node, Unsupported

RESIDENT = 2
"""Blocks on each multiprocessor."""

_HIDDEN = "__uint_as_float(0xff800000u)"


def write(body: Body, gpu: Gpu, share: int) -> None:
    """Write the phase. A product spreads over about ``share`` blocks."""
    values, root = Values(body), body.phase.root
    if root.op == "matvec":
        _matvec(body, values, root, gpu, share)
    elif root.op == "attention":
        _attention(body, values, root, gpu)
    elif root.op == "delta_state":
        _delta(body, values, root)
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


def _matvec(body: Body, values: Values, root: Node, gpu: Gpu, share: int) -> None:
    x, matrices, *packed = root.inputs
    (items, columns, k), (_, tokens, n), format = x.shape, root.shape, root.attrs["format"]
    rows, depth = (16, 256) if columns <= 4 else (32, 128)
    sums = 4 * min(ceil_div(k, depth), WARPS) * columns * rows
    tiles = max(min(ceil_div(ceil_div(n, rows), max(share // items, 1)), 16384 // sums), 1)
    ahead = min(tiles, (64 << 10 if gpu.arch >= 80 else 16 << 10) // (rows * k * format.bits // 8) + (gpu.arch >= 90))
    item, part = body.spread([items, ceil_div(n, tiles * rows)])
    first, half = part * (tiles * rows), C_TYPES[x.dtype]
    kind = f"Matvec<{format}, {half}, {k}, {columns}, {rows}, {depth}>"
    own_bytes = WARPS * slab_bytes(format, rows, depth) + 32
    shared = body.reserve(own_bytes + tiles * sums)

    with body.step(inline=True) as start:
        w, scales, *biases = map(values.address, packed)
        matrix = values.at(matrices, (item,))
        body.emit(
            f"static_assert(sizeof({kind}::Shared) == {own_bytes});",
            f"{kind}::start({shared}, {w}, {scales}, {(*biases, scales)[0]}, {matrix} * {n} + {first}, "
            f"least({n} - int({first}), {tiles * rows}), {ahead});",
        )

    if columns * k * x.dtype.size <= STAGED_BYTES:
        pitch = ceil_div(k, 64) * 64 + 32  # Two columns then lie in different banks.
        staged = body.reserve(2 * columns * pitch)
        with body.step() as step, body.loop((columns, k), width_for(columns * k, k)) as places:
            activations = [values.at(x, (item, *at)) for at in places]
            body.store(f"local<{half}>({staged})", half, flatten(places[0], (columns, pitch)), activations)
        with body.step(start, step, inline=True) as product:
            body.emit(f"{kind}::multiply<{pitch}, true>({shared}, {staged});")
    else:
        while not body.schedule.is_read(x, body.phase):
            [x] = x.inputs
        with body.step(start, inline=True) as product:
            body.emit(f"{kind}::multiply<{k}, false>({shared}, {values.address(x)} + {item * (2 * columns * k)});")

    with body.step(product), body.loop((tokens, tiles * rows)) as [(token, row)]:
        place = (item, token, first + row)
        with body.inside(place, root.shape):
            values.assume(root, place, f"{kind}::result<{root.attrs['terms']}>({shared}, {token}, {row})")
            _store_all(body, values, [place])


def _attention(body: Body, values: Values, root: Node, gpu: Gpu) -> None:
    q, k, v, length, *rest = root.inputs
    (batch, all_heads, _, dk), dv, repeats = q.shape, v.shape[3], q.shape[1] // k.shape[1]
    width = gcd(dk, dv, 8)
    lanes = min(1 << (max(dk, dv) // width - 1).bit_length(), 32)
    own = width * ceil_div(max(dk, dv), width * lanes)
    if own > 32:
        raise Unsupported("attention over heads wider than 1,024")
    heads = max(count for count in (1, 2, 3, 4) if repeats % count == 0 and count * own <= 32)
    groups = batch * all_heads // heads
    spans = max(min(RESIDENT * gpu.processors // groups, 32), 1)
    sequence, span, key_head, part = body.spread([batch, spans, k.shape[1], repeats // heads])
    head, key = key_head * repeats + part * heads + variable("head", heads), variable("key", k.shape[2])
    group = flatten((sequence, key_head, part), (batch, k.shape[1], repeats // heads))
    partial_bytes = ceil_div(4 * heads * (dv + 2), 16) * 16
    shared = f"*{body.allocate('Heads::Shared', WARPS * partial_bytes + 16)}"

    with body.step(inline=True) as start:
        body.emit(f"using Heads = Attention<{heads}, {dk}, {dv}, {width}, {lanes}, {spans}>;")
        body.emit(f"const Heads heads({span}, {values.at(length, ())});", "if (heads.span >= heads.spans) return;")
        for buffer in dict.fromkeys(each.inputs[0] for each in (k, v) if each.op == "cache_write"):
            row = values.cache_offset(buffer, (sequence, key_head, variable("heads.begin", k.shape[2]), ZERO))
            span_bytes = f"least(heads.end - heads.begin, 128u) * {buffer.shape[3] * buffer.dtype.size}"
            body.emit(
                f"if ({part} == 0) prefetch({values.pointer(buffer)} + {row}, {span_bytes}, threadIdx.x, THREADS);"
            )

    def run(node: Node, *outer: Index) -> list[Place]:
        return [(sequence, *outer, variable("run", node.shape[3] // width) * width + i) for i in range(width)]

    def define_rows(name: str, node: Node) -> None:
        with body.scope(f"const auto {name} = [&](u32 key, u32 run)", "};"):
            places, is_cache = run(node, key_head, key), node.op == "cache_write"
            old = [(values.old_row if is_cache else values.at)(node, place) for place in places]
            body.emit(f"Heads::Run row{{{{{', '.join(old)}}}}};")
            if is_cache:
                with body.scope(f"if (key == u32({values.at(node.inputs[2], ())}))"):
                    body.emit(f"row = {{{{{', '.join([values.new_row(node, place) for place in places])}}}}};")
            body.emit("return row;")

    with body.step(start, inline=True) as sums:
        with body.scope("const auto queries = [&](u32 head, u32 run)", "};"):
            query = [values.tiles.cached(q, place) for place in run(q, head, ZERO)]
            body.emit(f"return Heads::Run{{{{{', '.join(query)}}}}};")
        define_rows("keys", k)
        define_rows("values", v)
        with body.scope("const auto bias = [&](u32 head, u32 key)", "};"):
            mask = values.at(rest[0], (sequence, head, ZERO, key)) if root.attrs["masked"] else "0.0f"
            is_bool = root.attrs["masked"] and C_TYPES[rest[0].dtype] == "bool"
            body.emit(f"return {mask} ? 0.0f : {_HIDDEN};" if is_bool else f"return {mask};")
        scale = literal(root.attrs["scale"], root.dtype)
        body.emit(f"heads.accumulate({shared}, {scale}, queries, keys, values, bias);")

    with body.step(sums, inline=True):
        with body.scope("const auto sink = [&](u32 head)", "};"):
            body.emit(f"return {values.at(rest[-1], (head,)) if root.attrs['sinks'] else _HIDDEN};")
        # A cache line holds the parts of one group only, so that none is read before it is complete.
        pitch = ceil_div(spans * partial_bytes, 128) * 128
        parts = f"pointer<u8>({body.argument('scratch', groups * pitch)}) + {group * pitch}"
        ticket = f"pointer<u32>({body.argument('zeros', 4 * groups)}) + {group}"
        out = f"{values.pointer(root, constant=False)} + {group * (heads * dv)}"
        body.emit(f"heads.finish({shared}, reinterpret_cast<Heads::Partial*>({parts}), {ticket}, sink, {out});")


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
