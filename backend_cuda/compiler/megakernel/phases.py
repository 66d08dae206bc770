"""Write each kind of phase: a kernel of ``kernels/megakernel/`` or a plain loop, fed by generated code."""

from collections.abc import Callable, Sequence
from math import gcd

import mlx.core as mx

from backend_cuda.compiler.codegen.body import THREADS
from backend_cuda.compiler.codegen.index import ZERO, Coords, flatten, variable
from backend_cuda.compiler.codegen.tiles import lanes_for
from backend_cuda.compiler.codegen.values import replaced
from backend_cuda.compiler.ir.analysis import reduced_length, size
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel import attention, delta, gemv
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning
from backend_cuda.tuning.experts import COPYING_BLOCKS

_MAX_WIDTH = 8  # Half-precision values in the widest load.
_KEY_BITS = {mx.bfloat16: 16, mx.float16: 24}  # Of a float32's, in whole bytes.
_TOP_K_BYTES = 9344  # Room for a ``TopK``.


def write(body: PhaseBody, gpu: Gpu, gemv_blocks: int) -> None:
    """Write the phase. If it is a GEMV, it spreads over about ``gemv_blocks``."""
    values, root = PhaseValues(body), body.phase.root
    match root.op:
        case Op.GEMV:
            gemv.write(body, values, root, gemv_blocks, gpu)
        case Op.ATTENTION:
            attention.write(body, values, root, gpu)
        case Op.DELTA_STATE:
            delta.write(body, values, root)
        case Op.TOP_K:
            _top_k(body, values, root)
        case Op.GROUPS:
            _groups(body, values, root)
        case Op.ASSIGN:
            _assign(body, values, root)
        case Op.FILL:
            _fill(body, values, root)
        case Op.CACHE_WRITE:
            _cache_write(body, values, root)
        case _:
            _plain(body, values, root, gpu)


def _contiguous_box(shape: Sequence[int], count: int) -> list[int]:
    """Return the extents of a box of at most ``count`` elements that is contiguous in ``shape``."""
    extents = []
    for length in reversed(shape):
        extents.append(min(length, max(count, 1)))
        count //= length
    return extents[::-1]


def _box_for_each_block(body: PhaseBody, shape: Sequence[int], extents: Sequence[int]) -> Callable[[Coords], Coords]:
    """Return the function from coordinates in the block's box to those in ``shape``."""
    box = body.spread([ceil_div(length, extent) for length, extent in zip(shape, extents, strict=True)])

    def absolute(within: Coords) -> Coords:
        return tuple(number * extent + i for number, extent, i in zip(box, extents, within, strict=True))

    return absolute


def _plain(body: PhaseBody, values: PhaseValues, root: Node, gpu: Gpu) -> None:
    shape, width = root.shape, 1
    if reduced_length(root):
        lanes, _ = lanes_for(root)
        rows = THREADS // lanes
        turns = ceil_div(size(root), rows * tuning.RESIDENT_BLOCKS * gpu.processors)
        extents = _contiguous_box(shape, rows * min(turns, tuning.MAX_REDUCTION_TURNS))
    elif root.op == Op.ARGSORT:
        extents = _contiguous_box(shape, shape[-1])
    else:
        if size(root) >= tuning.MIN_VECTORIZED_ELEMENTS:
            width = gcd(shape[-1], _MAX_WIDTH)
        extents = _contiguous_box(shape, THREADS * width)
    absolute = _box_for_each_block(body, shape, extents)
    with body.stage(), body.loop(extents, width) as in_box:
        neighbours = [absolute(each) for each in in_box]
        with body.inside(neighbours[0], shape):
            values.store_all(neighbours)


def _cache_write(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    buffer, rows, position, _ = root.inputs
    extents = _contiguous_box(rows.shape, THREADS)
    absolute = _box_for_each_block(body, rows.shape, extents)
    with body.stage(), body.loop(extents) as [in_box]:
        coords = absolute(in_box)
        with body.inside(coords, rows.shape):
            capacity = values.capacity(buffer)
            row = body.let("u32", f"wrap({values.at(position, ())} + {coords[2]}, {capacity})")
            offset = values.cache_offset(root, replaced(coords, 2, variable(row, buffer.shape[2])))
            body.store(values.pointer(buffer, constant=False), C_TYPES[rows.dtype], offset, [values.at(rows, coords)])


def _top_k(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    x, length = root.inputs
    row = body.spread(root.shape[:-1])
    kind = f"TopK<{root.shape[-1]}, {root.attrs['largest']:d}, {_KEY_BITS.get(x.dtype, 32)}>"
    with body.stage():
        with body.scope("const auto key = [&](u32 place)", "};"):
            body.emit(f"return sort_key({values.at(x, (*row, variable('place', x.shape[-1])))});")
        shared = body.shared_pointer(kind, body.reserve(_TOP_K_BYTES))
        out = f"{values.pointer(root, constant=False)} + {flatten((*row, ZERO), root.shape)}"
        body.emit(
            f"static_assert(sizeof({kind}) <= {_TOP_K_BYTES});",
            f"{shared}->select(key, {values.at(length, ())}, {out});",
        )


def _groups(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    [matrices], (groups, width) = root.inputs, root.shape
    items, members = size(matrices), width - 1
    with body.stage():
        chosen = values.tiles.stored(matrices, (ZERO,))
        leads = body.shared_pointer("u32", body.reserve(4 * items))
        table = values.pointer(root, constant=False)
        body.emit(f"group_items<{items}, {groups}, {members}>({chosen}, {leads}, {table});")


def _layer(values: PhaseValues, node: Node) -> str:
    return f"*global_pointer<const Layer>({values.address(node)})"


def _assign(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    """Its further inputs are not read. They only make it wait, so that it evicts no expert that is in use."""
    experts, layer, *_ = root.inputs
    with body.stage():
        store, wanted = _layer(values, layer), values.tiles.stored(experts, (ZERO,))
        tickets = values.pointer(root, constant=False)
        body.emit(f"if (threadIdx.x < 32) assign_slots({store}, {wanted}, {size(root)}, {tickets});")


def _fill(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    tickets, layer = root.inputs
    [block] = body.spread([COPYING_BLOCKS])
    with body.stage():
        store, assigned = _layer(values, layer), values.pointer(tickets)
        body.emit(f"fill_slots({store}, {assigned}, {size(root)}, {block}, {COPYING_BLOCKS});")
        with body.scope(f"if ({block} == 0)"), body.loop(root.shape) as [coords]:
            slots = values.pointer(root, constant=False)
            body.store(slots, "u32", coords[0], [f"{values.at(tickets, coords)} & ~MISSED"])
