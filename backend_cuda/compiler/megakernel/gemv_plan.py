"""Size a GEMV's phase: its blocks, and what each keeps in shared memory."""

from dataclasses import dataclass, replace
from math import prod

from backend_cuda.compiler.codegen.body import WARPS
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.ops import plan as planner
from backend_cuda.ops.formats import Format
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning
from backend_cuda.tuning.gemm import GEMV_STAGES

_HALF_BYTES = 2
_BANK_ROW = 64  # Half-precision values that span the banks of shared memory.


@dataclass(frozen=True)
class GemvPlan:
    format: Format
    tiling: planner.Plan
    tokens: int
    """The rows of the result that a block makes, each from ``columns // tokens`` columns of activations."""
    columns: int
    is_staged: bool
    """Whether a block copies its activations to shared memory."""
    pitch: int
    """From one column to the next, wherever the block reads them."""
    stage_bytes: int
    """For one tile of weights for each warp."""
    shared_bytes: int
    """What a block may take, without those that are spare."""

    @property
    def staged_bytes(self) -> int:
        return _HALF_BYTES * self.columns * self.pitch if self.is_staged else 0

    def pipeline_stages(self, reserved_bytes: int) -> int:
        """Return how many tiles a warp has in flight, given the shared memory that the block's other needs take."""
        return planner.with_stages(
            replace(self.tiling, tiles=0), self.format, self.shared_bytes - reserved_bytes
        ).stages


def plan_gemv(root: Node, blocks: int, is_stored: bool, gpu: Gpu) -> GemvPlan:
    """Spread over about ``blocks`` blocks at a time. If another phase has not stored x, each block computes it."""
    x, matrices, codes, *_ = root.inputs
    (items, columns, k), (_, tokens, n) = x.shape, root.shape
    format, parts = root.attrs["format"], root.attrs["parts"]
    if matrices.op == Op.GROUPS:
        tokens = tuning.GROUP_COLUMNS // parts
        columns = tokens * parts
        blocks = int(blocks * tuning.GROUP_WAVES * items / _expected_matrices(items, prod(codes.shape[:-2])))
    tiling = planner.share_rows(format, n, k, columns, blocks // items)

    resident_bytes = gpu.shared_bytes // tuning.RESIDENT_BLOCKS
    shared_bytes = resident_bytes - tuning.SPARE_SHARED_BYTES
    stage_bytes = WARPS * planner.warp_tile_bytes(format, tiling.rows, tiling.depth)
    free = shared_bytes - planner.shared_bytes(tiling, format)
    max_padding = 2 * _BANK_ROW * _HALF_BYTES * columns
    beside_a_full_pipeline = free - GEMV_STAGES * stage_bytes - max_padding
    allowed = tuning.STAGED_BYTES
    if is_stored:  # A copy of x may then cost a second resident block, but not the first.
        allowed = min(allowed, free + resident_bytes - stage_bytes)
    is_staged = _HALF_BYTES * columns * k <= max(allowed, beside_a_full_pipeline)
    # With half a row of padding, two columns lie in different banks.
    pitch = ceil_div(k, _BANK_ROW) * _BANK_ROW + _BANK_ROW // 2 if is_staged else k
    return GemvPlan(format, tiling, tokens, columns, is_staged, pitch, stage_bytes, shared_bytes)


def _expected_matrices(items: int, matrices: int) -> float:
    """Return how many matrices are used if each item picks one at random."""
    return matrices * (1 - (1 - 1 / matrices) ** items)
