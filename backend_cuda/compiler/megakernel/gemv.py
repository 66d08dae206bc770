"""Write a GEMV's phase: a block takes some rows of one matrix, for one item or for one group of items."""

from backend_cuda.compiler.codegen.body import Stage
from backend_cuda.compiler.codegen.index import ZERO, Index, flatten, variable
from backend_cuda.compiler.codegen.tiles import width_for
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel.body import PhaseBody, PhaseValues
from backend_cuda.compiler.megakernel.gemv_plan import plan_gemv
from backend_cuda.ops import plan as planner
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.runtime.probe import Gpu

_BLOCK_ALIGNMENT = 128  # Of ``GemvBlock``, whose fields take as much after its tiles.


def write(body: PhaseBody, values: PhaseValues, root: Node, blocks: int, gpu: Gpu) -> None:
    """Spread over about ``blocks`` blocks at a time."""
    writer = _GroupWriter if root.inputs[1].op == Op.GROUPS else _ItemWriter
    writer(body, values, root, blocks, gpu).write()


class _ItemWriter:
    """Each block multiplies the columns of one item."""

    scattered = False
    """Whether a block must look up where its columns are."""

    def __init__(self, body: PhaseBody, values: PhaseValues, root: Node, blocks: int, gpu: Gpu) -> None:
        self.body, self.values, self.root = body, values, root
        self.x, self.matrices, *self.packed = root.inputs
        self.k, self.n = self.x.shape[2], root.shape[2]
        self.stored_x = _stored(values, self.x)
        self.plan = plan = plan_gemv(root, blocks, self.stored_x is not None, gpu)
        self.pairing = planner.pairing(plan.format, self.x.dtype, root.dtype)
        self.item, part = body.spread([self.matrices.shape[0], ceil_div(self.n, plan.tiling.block_rows)])
        self.first_row = part * plan.tiling.block_rows
        self.sums = body.reserve(planner.shared_bytes(plan.tiling, plan.format))
        self.staged = body.reserve(plan.staged_bytes)

    def write(self) -> None:
        body, values, plan = self.body, self.values, self.plan
        staging = [] if self.stored_x else [self._compute_activations()]

        with body.stage(inline=True) as start:
            matrix = self.matrix()
            # A format without scales or biases passes an address that is not read.
            packed = (*self.packed, self.packed[-1], self.packed[-1])[:3]
            codes, scales, biases = (self._address(each, matrix) for each in packed)
            # A lane knows the row of x for one column: to copy it, or else to read it at each turn.
            x_row = self.x_row(variable("(threadIdx.x % 32)" if plan.is_staged else "(threadIdx.x % 32 / 4)", 32))
            kind, shared = self._declare_block()
            first = self.first_row if packed[0].op == Op.STACK else f"{matrix} * {self.n} + {self.first_row}"
            rows = f"math::min({self.n} - int({self.first_row}), {plan.tiling.block_rows})"
            log2_split_k = plan.tiling.split_k.bit_length() - 1
            body.emit(f"{kind}::start({shared}, {codes}, {scales}, {biases}, {first}, {rows}, {log2_split_k});")

        if self.stored_x and plan.is_staged:
            with body.stage(*([start] if self.scattered else []), inline=True) as copy:
                to, source = body.shared_offset(self.staged), values.address(self.stored_x)
                body.emit(f"{kind}::stage<{plan.pitch}>({to}, {source}, {x_row});")
            staging.append(copy)

        with body.stage(start, *staging, inline=True) as product:
            if self.stored_x and not plan.is_staged:
                source = f"{values.address(self.stored_x)} + {x_row} * {self.k * self.x.dtype.size}u"
                pitch = 0 if self.scattered else plan.pitch
            else:
                source, pitch = body.shared_offset(self.staged), plan.pitch
            sums = body.shared_offset(self.sums)
            body.emit(f"{kind}::multiply<{pitch}, {plan.is_staged:d}>({shared}, {source}, {sums});")

        self._epilogue(product)

    def matrix(self) -> str:
        return self.values.at(self.matrices, (self.item,))

    def x_row(self, lane: Index) -> str:
        """Return the row of x that the lane copies, or -1. If x is not staged, return the row that it reads from."""
        first = self.item * self.plan.columns
        return f"({lane} < {self.plan.columns} ? {first + lane} : -1)" if self.plan.is_staged else f"{first}"

    def result_row(self, token: Index) -> tuple[Index, Index]:
        return self.item, token

    def _address(self, weights: Node, matrix: str) -> str:
        """Return where a stack starts, or if its matrices lie apart, where this one does."""
        *others, last = map(self.values.address, weights.inputs if weights.op == Op.STACK else [weights])
        return "".join(f"{matrix} == {i} ? {address} : " for i, address in enumerate(others)) + last

    def _compute_activations(self) -> Stage:
        body, columns, half = self.body, self.plan.columns, C_TYPES[self.x.dtype]
        with body.stage() as stage, body.loop((columns, self.k), width_for(columns * self.k, self.k)) as neighbours:
            activations = [self.values.at(self.x, (self.item, column, self._paired(at))) for column, at in neighbours]
            offset = flatten(neighbours[0], (columns, self.plan.pitch))
            body.store(body.shared_pointer(half, self.staged), half, offset, activations)
        return stage

    def _paired(self, position: Index) -> Index:
        """Return which activation goes to ``position``. See ``Pairing`` in ``kernels/formats.cuh``."""
        if self.pairing == "NEIGHBOURS":
            return position
        unit, within = divmod(position, 8)
        pair, half = divmod(within, 2)
        return unit * 8 + half * 4 + pair

    def _declare_block(self) -> tuple[str, str]:
        """Give the pipeline the shared memory that is left. Return the ``GemvBlock``'s type and where it lies."""
        body, plan, tiling = self.body, self.plan, self.plan.tiling
        stages = plan.pipeline_stages(body.shared_bytes)
        sizes = f"{self.k}, {plan.columns}, {tiling.rows}, {tiling.depth}, {stages}"
        whole_tiles = self.n % tiling.rows == 0
        kind = f"GemvBlock<Gemv<{plan.format}, {C_TYPES[self.x.dtype]}, {sizes}, {self.pairing}, {whole_tiles:d}>>"
        size = stages * plan.stage_bytes + _BLOCK_ALIGNMENT
        body.emit(f"static_assert(sizeof({kind}) == {size});")
        return kind, body.shared_offset(body.reserve(size, _BLOCK_ALIGNMENT))

    def _epilogue(self, product: Stage) -> None:
        body, root, tiling = self.body, self.root, self.plan.tiling
        kind = f"Sums<{self.plan.columns}, {tiling.rows}>"
        used_splits = min(tiling.split_k, ceil_div(self.k, tiling.depth))
        with body.stage(product), body.loop((self.plan.tokens, tiling.block_rows)) as [(token, row)]:
            coords = (*self.result_row(token), self.first_row + row)
            with body.inside(coords, root.shape):
                arguments = f"{body.shared_pointer(kind, self.sums)}, {tiling.split_k}, {used_splits}, {token}, {row}"
                self.values.assume(root, coords, f"{kind}::total<{root.attrs['parts']}>({arguments})")
                self.values.store_all([coords])


class _GroupWriter(_ItemWriter):
    """Each block multiplies a group of items that share a matrix. A missing member's number is past the last."""

    scattered = True

    def matrix(self) -> str:
        return self.values.at(self.matrices, (self.item, ZERO))

    def x_row(self, lane: Index) -> str:
        items, columns, parts = self.x.shape[0], self.plan.columns, self.root.attrs["parts"]
        _, column = divmod(lane, columns)
        token, part = divmod(column, parts)
        leader = self._member(ZERO)
        self.body.emit(f"if ({leader} == {items}u) return;")
        member = self._member(token)
        missing = "-1" if self.plan.is_staged else f"{leader} * {parts}"
        exists = f"{lane} < {columns} && {member} < {items}"
        return self.body.let("int", f"{exists} ? {member} * {parts} + {part} : {missing}")

    def result_row(self, token: Index) -> tuple[Index, Index]:
        return variable(self._member(token), self.x.shape[0] + 1), ZERO

    def _member(self, number: Index) -> str:
        return self.values.at(self.matrices, (self.item, number + 1))


def _stored(values: PhaseValues, x: Node) -> Node | None:
    """Return the buffer in which another phase leaves x, if one does."""
    while not values.is_from_another_phase(x):
        if x.op != Op.RESHAPE:
            return None
        [x] = x.inputs
    return x
