"""Write an attention phase: a block takes one query's heads that share keys, a span of those, and some values."""

from math import gcd, prod

import mlx.core as mx

from backend_cuda.compiler.codegen.body import WARPS
from backend_cuda.compiler.codegen.index import ZERO, Coords, Index, flatten, variable
from backend_cuda.compiler.codegen.render import literal
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.ops.plan import tensor_terms
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu

_MAX_SPANS = 64


def write(body: PhaseBody, values: PhaseValues, root: Node, blocks: int, gpu: Gpu) -> None:
    """Spread over about ``blocks`` blocks, of which a short context leaves most idle."""
    q, k, v, length, *rest = root.inputs
    (batch, all_heads, queries, dk), all_values, key_heads = q.shape, v.shape[3], k.shape[1]
    mask, repeats = rest[0] if root.attrs["masked"] else None, all_heads // key_heads
    if on_tensor_cores := _suits_tensor_cores(q, k, v, mask, gpu):
        most_heads, dv, stride = 8, gcd(all_values, 128), 16 * WARPS
    else:
        dv, width = all_values, gcd(dk, all_values, 8)
        lanes = min(1 << (max(dk, dv) // width - 1).bit_length(), 32)
        runs = ceil_div(max(dk, dv), width * lanes)
        most_heads, stride = min(32 // (width * runs), 4), WARPS * max(4 // runs, 1) * 32 // lanes
        if not most_heads:
            raise Unsupported("attention over heads wider than 1,024")
    heads = max(count for count in range(1, most_heads + 1) if repeats % count == 0)
    counts = batch, key_heads, repeats // heads, all_values // dv, queries
    groups = prod(counts)
    spans = max(min(blocks // groups, _MAX_SPANS), 1)
    sequence, span, key_head, part, piece, token = body.spread([batch, spans, *counts[1:]])
    first_head, key = key_head * repeats + part * heads, variable("key", k.shape[2])
    head, group = first_head + variable("head", heads), flatten((sequence, key_head, part, piece, token), counts)
    partial_bytes = ceil_div(4 * heads * (dv + 2), 16) * 16
    shared_offset = body.reserve(WARPS * partial_bytes + 16)

    with body.stage(inline=True) as start:
        shared = f"*{body.shared_pointer('Heads::Shared', shared_offset)}"
        body.emit(f"using Heads = Attention<{heads}, {dv}, {queries * all_values}, {stride}, {spans}>;")
        seen = values.at(length, ()) + f" - {queries - 1} + {token}" * root.attrs["causal"]
        body.emit(f"const Heads heads({span}, {seen});", "if (heads.span >= heads.spans) return;")
        parts_read = (each for x in (k, v) for each in (x.inputs if x.op == Op.DEQUANTIZE else [x]))
        for cached in dict.fromkeys(each for each in parts_read if each.op == Op.CACHE_WRITE):
            buffer = cached.inputs[0]
            row = values.cache_offset(cached, (sequence, key_head, variable("heads.begin", k.shape[2]), ZERO))
            size = f"math::min(heads.end - heads.begin, 384u) * {buffer.shape[3] * buffer.dtype.size}"
            prefetch = f"prefetch({values.pointer(buffer)} + {row}, {size}, threadIdx.x, THREADS);"
            body.emit(f"if ({part + piece + token} == 0) {prefetch}")

    def define_pointers(name: str, node: Node, column: Index) -> None:
        """The step's own rows are not in the cache yet."""
        (buffer, rows, *_), (is_new, which) = node.inputs, values.among_new(node, key)
        old = values.cache_offset(node, (sequence, key_head, ZERO, column))
        new = values.tiles.stored(rows, (sequence, key_head, which, column))
        body.emit(
            f"const auto* old_{name} = {values.pointer(buffer)} + {old};",
            f"const auto {name} = [&](u32 key) {{ return {is_new} ? {new} : old_{name} + key * {buffer.shape[3]}; }};",
        )

    def run(node: Node, *outer: Index) -> list[Coords]:
        return [(sequence, *outer, variable("run", node.shape[3] // width) * width + i) for i in range(width)]

    def define_runs(name: str, node: Node) -> None:
        with body.scope(f"const auto {name} = [&](u32 key, u32 run)", "};"):
            neighbours, is_cache = run(node, key_head, key), node.op == Op.CACHE_WRITE
            old = [(values.old_row if is_cache else values.at)(node, coords) for coords in neighbours]
            body.emit(f"Vector<float, {width}> row{{{{{', '.join(old)}}}}};")
            if is_cache:
                with body.scope(f"if ({values.among_new(node, key)[0]})"):
                    body.emit(f"row = {{{{{', '.join([values.new_row(node, coords) for coords in neighbours])}}}}};")
            body.emit("return row;")

    with body.stage(start, inline=True) as sums:
        with body.scope("const auto bias = [&](u32 head, u32 key)", "};"):
            seen = values.at(mask, (sequence, head, token, key)) if mask else "0.0f"
            body.emit(f"return {seen} ? 0.0f : neg_inf();" if _hides(mask) else f"return {seen};")
        arguments = f"heads, {shared}, {literal(root.attrs['scale'], root.dtype)}, queries, keys, values, bias"
        if on_tensor_cores:
            query = values.tiles.stored(q, (sequence, head, token, ZERO))
            body.emit(f"const auto queries = [&](u32 head) {{ return {query}; }};")
            define_pointers("keys", k, ZERO)
            define_pointers("values", v, piece * dv)
            spare = f"values({values.at(v.inputs[2], ())})" if _hides(mask) else "nullptr"
            body.emit(f"accumulate_on_tensor_cores<{heads}, {dk}, {dv}, {C_TYPES[q.dtype]}>({arguments}, {spare});")
        else:
            with body.scope("const auto queries = [&](u32 head, u32 run)", "};"):
                query = ", ".join([values.tiles.cached(q, coords) for coords in run(q, head, token)])
                body.emit(f"return Vector<float, {width}>{{{{{query}}}}};")
            define_runs("keys", k)
            define_runs("values", v)
            body.emit(f"accumulate_on_lanes<{heads}, {dk}, {dv}, {width}, {lanes}>({arguments});")

    with body.stage(sums, inline=True):
        with body.scope("const auto sink = [&](u32 head)", "};"):
            body.emit(f"return {values.at(rest[-1], (head,)) if root.attrs['sinks'] else 'neg_inf()'};")
        # A cache line holds the parts of one group only, so that none is read before it is complete.
        pitch = ceil_div(spans * partial_bytes, 128) * 128
        parts = f"pointer<u8>({body.argument('scratch', groups * pitch)}) + {group * pitch}"
        ticket = f"pointer<u32>({body.argument('zeros', 4 * groups)}) + {group}"
        first = flatten((sequence, first_head, token, piece * dv), root.shape)
        out = f"{values.pointer(root, constant=False)} + {first}"
        body.emit(f"heads.finish({shared}, reinterpret_cast<Heads::Partial*>({parts}), {ticket}, sink, {out});")


def _hides(mask: Node | None) -> bool:
    return mask is not None and mask.dtype == mx.bool_


def _suits_tensor_cores(q: Node, k: Node, v: Node, mask: Node | None, gpu: Gpu) -> bool:
    source = mask.inputs[0] if mask and mask.op == Op.BROADCAST else mask
    same_for_all_heads = not _hides(mask) or (source is not None and source.shape[-3:-2] in ((), (1,)))
    fits = k.shape[3] % 32 == 0 and v.shape[3] % 64 == 0 and not tensor_terms(q.dtype, gpu)
    return fits and same_for_all_heads and k.op == v.op == Op.CACHE_WRITE
