"""Write a product's phase: a block takes some rows of one matrix, for one item or for one group of items."""

from dataclasses import replace
from math import prod

from backend_cuda.compiler.codegen.body import WARPS
from backend_cuda.compiler.codegen.index import ZERO, Index, flatten, variable
from backend_cuda.compiler.codegen.tiles import width_for
from backend_cuda.compiler.ir.analysis import size
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.compiler.megakernel.schedule import STAGED_BYTES
from backend_cuda.compiler.passes.products import GROUP_COLUMNS
from backend_cuda.ops import plan as planner
from backend_cuda.runtime.launch import C_TYPES, ceil_div

GROUP_WAVES = 4
"""Only the step knows how many groups it has. Smaller blocks let the GPU even the work out."""

_SPARE_BYTES = 4096  # Of shared memory, for a block's arguments and the epilogue.


def write_groups(body: PhaseBody, values: PhaseValues, root: Node) -> None:
    [matrices], (groups, width) = root.inputs, root.shape
    with body.stage():
        arguments = (
            f"{values.tiles.stored(matrices, (ZERO,))}, {body.shared_pointer('u32', body.reserve(4 * size(matrices)))}"
        )
        body.emit(f"group_items<{size(matrices)}, {groups}, {width - 1}>({arguments}, {values.pointer(root, False)});")


class _Items:
    """Each block multiplies the columns of one item."""

    scattered = False
    """Whether a block must look up where its columns are."""

    def __init__(self, body: PhaseBody, values: PhaseValues, root: Node) -> None:
        self._body, self._values, self._root = body, values, root
        x, self._matrices, *_ = root.inputs
        (self._items, self.columns, _), self.tokens = x.shape, root.shape[1]

    def blocks_for_each(self, blocks: int) -> int:
        return blocks // self._items

    def matrix(self, item: Index) -> str:
        return self._values.at(self._matrices, (item,))

    def x_row(self, item: Index, lane: Index, is_staged: bool) -> str:
        first = item * self.columns
        return f"({lane} < {self.columns} ? {first + lane} : -1)" if is_staged else f"{first}"

    def coords(self, item: Index, token: Index) -> tuple[Index, Index]:
        return item, token


class _Groups(_Items):
    """Each block multiplies a group of items that share a matrix. A missing member's number is past the last."""

    scattered = True

    def __init__(self, body: PhaseBody, values: PhaseValues, root: Node) -> None:
        super().__init__(body, values, root)
        self.tokens = GROUP_COLUMNS // root.attrs["terms"]
        self.columns = self.tokens * root.attrs["terms"]

    def blocks_for_each(self, blocks: int) -> int:
        items, count = self._items, prod(self._root.inputs[2].shape[:-2])
        return int(blocks * GROUP_WAVES * items / (count * (1 - (1 - 1 / count) ** items))) // items  # Random routes.

    def matrix(self, item: Index) -> str:
        return self._values.at(self._matrices, (item, ZERO))

    def x_row(self, item: Index, lane: Index, is_staged: bool) -> str:
        terms = self._root.attrs["terms"]
        token, term = divmod(divmod(lane, self.columns)[1], terms)
        self._body.emit(f"if ({self._member(item, ZERO)} == {self._items}u) return;")
        missing, member = "-1" if is_staged else f"{self._member(item, ZERO)} * {terms}", self._member(item, token)
        exists = f"{lane} < {self.columns} && {member} < {self._items}"
        return self._body.let("int", f"{exists} ? {member} * {terms} + {term} : {missing}")

    def coords(self, item: Index, token: Index) -> tuple[Index, Index]:
        return variable(self._member(item, token), self._items + 1), ZERO

    def _member(self, item: Index, number: Index) -> str:
        return self._values.at(self._matrices, (item, number + 1))


def write(body: PhaseBody, values: PhaseValues, root: Node, blocks: int, shared_bytes: int) -> None:
    """Spread over about ``blocks`` blocks at a time, each with up to ``shared_bytes``."""
    x, matrices, *packed = root.inputs
    k, n, format, terms = x.shape[2], root.shape[2], root.attrs["format"], root.attrs["terms"]
    work = (_Groups if matrices.op == Op.GROUPS else _Items)(body, values, root)
    columns, half = work.columns, C_TYPES[x.dtype]
    plan = planner.share_rows(format, n, k, columns, work.blocks_for_each(blocks))
    item, part = body.spread([matrices.shape[0], ceil_div(n, plan.block_rows)])
    first, sums = part * plan.block_rows, body.reserve(planner.shared_bytes(plan, format))
    pairing = planner.pairing(format, x.dtype, root.dtype)

    stored, rings_bytes = x, WARPS * planner.slab_bytes(format, plan.rows, plan.depth)
    while stored.op == Op.RESHAPE and not body.schedule.is_read(stored, body.phase):
        [stored] = stored.inputs
    is_stored, room = body.schedule.is_read(stored, body.phase), shared_bytes - body.shared_bytes - _SPARE_BYTES
    # A copy of x may cost a second resident block, but not the first.
    alone = min(room + shared_bytes - rings_bytes, STAGED_BYTES) if is_stored else STAGED_BYTES
    is_staged = 2 * columns * k <= max(alone, room - planner.MAX_STAGES * rings_bytes - 256 * columns)
    pitch, staging = ceil_div(k, 64) * 64 + 32 if is_staged else k, []  # Two columns then lie in different banks.
    staged = body.reserve(2 * columns * pitch * is_staged)
    if not is_stored:
        with body.stage() as stage, body.loop((columns, k), width_for(columns * k, k)) as neighbours:
            order = _paired_apart if pairing != "NEIGHBOURS" else lambda at: at
            activations = [values.at(x, (item, column, order(at))) for column, at in neighbours]
            body.store(body.shared_pointer(half, staged), half, flatten(neighbours[0], (columns, pitch)), activations)
        staging.append(stage)

    with body.stage(inline=True) as start:
        addresses = ", ".join(values.address(each) for each in (*packed, packed[-1], packed[-1])[:3])
        matrix = work.matrix(item)
        # A lane knows the row of x for one column: to copy it, or else to read it at each turn.
        lane = variable("(threadIdx.x % 32)" if is_staged else "(threadIdx.x % 32 / 4)", 32)
        x_row = work.x_row(item, lane, is_staged)
        room = shared_bytes - body.shared_bytes - _SPARE_BYTES
        stages = planner.with_stages(replace(plan, tiles=0), format, room).stages
        sizes = f"{k}, {columns}, {plan.rows}, {plan.depth}, {stages}"
        kind = f"Product<Gemv<{format}, {half}, {sizes}, {pairing}, {n % plan.rows == 0:d}>>"
        own_bytes = stages * rings_bytes + 128
        shared = body.shared_offset(body.reserve(own_bytes, 128))
        body.emit(
            f"static_assert(sizeof({kind}) == {own_bytes});",
            f"{kind}::start({shared}, {addresses}, {matrix} * {n} + {first}, "
            f"math::min({n} - int({first}), {plan.block_rows}), {plan.split_k.bit_length() - 1});",
        )
    if is_stored and is_staged:
        with body.stage(*[start] * work.scattered, inline=True) as stage:
            body.emit(f"{kind}::stage<{pitch}>({body.shared_offset(staged)}, {values.address(stored)}, {x_row});")
        staging.append(stage)
    with body.stage(start, *staging, inline=True) as product:
        source = body.shared_offset(staged) if is_staged else f"{values.address(stored)} + {x_row} * {2 * k}u"
        stride = pitch * (is_staged or not work.scattered)
        body.emit(f"{kind}::multiply<{stride}, {is_staged:d}>({shared}, {source}, {body.shared_offset(sums)});")

    with body.stage(product), body.loop((work.tokens, plan.block_rows)) as [(token, row)]:
        coords = (*work.coords(item, token), first + row)
        table, split_k = (
            f"Sums<{columns}, {plan.rows}>",
            f"{plan.split_k}, {min(plan.split_k, ceil_div(k, plan.depth))}",
        )
        with body.inside(coords, root.shape):
            values.assume(
                root, coords, f"{table}::total<{terms}>({body.shared_pointer(table, sums)}, {split_k}, {token}, {row})"
            )
            values.store_all([coords])


def _paired_apart(at: Index) -> Index:
    """Return which activation goes to position ``at``. See ``Pairing`` in ``kernels/formats.cuh``."""
    unit, within = divmod(at, 8)
    pair, half = divmod(within, 2)
    return unit * 8 + half * 4 + pair
