"""Choose a kernel and its tiles for a quantized product. Pure: no arrays, no GPU."""

from dataclasses import dataclass, replace

import mlx.core as mx

from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.ops.gemm import Gemm
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

_METAL_ROUNDS_FROM = 4  # Rows of an untransposed product, from which Metal rounds each weight to half precision.
_PADDING_WORDS = {4: 0, 8: 8, 16: 0}  # After a row of a warp tile, by the bits of a code. Other widths have 4.


@dataclass(frozen=True)
class Problem:
    """``items`` products of ``m`` x ``k`` by ``k`` x ``n``, over a stack of ``matrices``.

    ``gathered`` means that index arrays, not broadcasting, pair the operands, and ``scaled`` that each matrix has a
    global scale.
    """

    format: Format
    x_dtype: mx.Dtype
    out_dtype: mx.Dtype
    transpose: bool
    m: int
    n: int
    k: int
    items: int = 1
    matrices: int = 1
    gathered: bool = False
    scaled: bool = False


@dataclass(frozen=True)
class Plan:
    """A file of ``kernels/gemm/`` and its parameters, or ``"library"``: dequantize, then MLX's own matmul.

    ``"gemm"`` has no parameters here, since ``ops/gemm.py`` chooses its tiles.
    """

    kernel: str
    hi_lo_parts: int = 0
    columns: int = 0
    warps: int = 0
    rows: int = 0
    depth: int = 0
    blocks: int = 1
    split_k: int = 1
    tiles: int = 0
    stages: int = 0
    precise: bool = True
    routed: bool = False
    hopper: bool = False

    @property
    def tokens(self) -> int:
        """Rows of x per block."""
        return self.columns // max(self.hi_lo_parts, 1)

    @property
    def block_rows(self) -> int:
        """Rows of w per block."""
        return (self.tiles or self.warps) * self.rows


def hi_lo_parts(dtype: mx.Dtype, gpu: Gpu) -> int:
    """Return how many f16 values stand for one activation on tensor cores, or 0 if it can go as it is."""
    if dtype == mx.float32:
        return 2
    return 1 if dtype == mx.bfloat16 and gpu.arch < 80 else 0


def pairing(format: Format, x_dtype: mx.Dtype, out_dtype: mx.Dtype) -> str:
    """Return the fastest ``Pairing``. Lifting costs four bits of each float32 sum, which only bfloat16 has to spare."""
    if format.bits != 4:
        return "NEIGHBOURS"
    return "LIFTED" if format.mode == "affine" and x_dtype == out_dtype == mx.bfloat16 else "APART"


def warp_tile_bytes(format: Format, rows: int, depth: int) -> int:
    """Return the size of ``WarpTile::Shared``, which the kernels check."""
    pitch = ceil_div(depth * format.bits, 256) * 8 + _PADDING_WORDS.get(format.bits, 4)
    codes = 4 * rows * pitch
    scales = 8 * max(depth // format.group_size, 1) * (rows + 2)
    return ceil_div(codes + scales, 128) * 128


def shared_bytes(plan: Plan, format: Format) -> int:
    """Return the dynamic shared memory of a launch."""
    warp_tile = warp_tile_bytes(format, plan.rows, plan.depth)
    if plan.kernel == "matmul":
        return plan.columns * (4 * plan.depth + 8) + plan.warps * warp_tile
    return plan.warps * plan.stages * warp_tile + plan.tiles * plan.split_k * sums_bytes(plan)


def sums_bytes(plan: Plan) -> int:
    """Return the size of ``Sums``."""
    padding = 1 if plan.columns > 1 else 0
    return 4 * plan.columns * (plan.rows + padding)


def as_gemm(problem: Problem, routed: bool) -> Gemm:
    """Describe a transposed product of one item, or a ``routed`` one, to the Hopper GEMM."""
    experts = problem.matrices if routed else 0
    return Gemm(problem.format, problem.x_dtype, problem.k, (problem.n,), experts, views=True)


def choose(problem: Problem, gpu: Gpu) -> Plan:
    """Return the fastest plan known for ``problem``."""
    if not problem.transpose:
        return _untransposed(problem, gpu)
    routed = _is_worth_routing(problem)
    if _suits_gemm(problem, routed, gpu):
        return Plan("gemm", routed=routed)

    if routed:
        return for_routed(problem, gpu)

    parts, precise = hi_lo_parts(problem.x_dtype, gpu), _is_precise(problem, gpu)
    columns = problem.m * max(parts, 1)
    largest = _matmul(columns, parts, precise, gpu)
    narrow = replace(largest, columns=min(largest.columns, 64))
    candidates = largest, narrow, replace(narrow, rows=16)
    tiled = next((plan for plan in candidates if _fills_gpu(problem, plan, gpu)), None)
    is_small = gpu.hopper and problem.n * problem.k <= tuning.SMALL_MATRIX
    library_rows = tuning.LIBRARY_ROWS if tiled else tuning.LIBRARY_ROWS_UNTILED
    if problem.m > library_rows and not (precise or problem.gathered or is_small):
        return Plan("library")
    if tiled and columns > tuning.MAX_GEMV_COLUMNS:
        return tiled
    return _gemv(problem, columns, parts, gpu)


def for_routed(problem: Problem, gpu: Gpu) -> Plan:
    """Return the plan for rows that are grouped by expert, where the Hopper GEMM does not apply."""
    parts = hi_lo_parts(problem.x_dtype, gpu)
    columns = int(tuning.GROUP_SLACK * max(parts, 1) * problem.items / problem.matrices)
    return replace(_matmul(columns, parts, _is_precise(problem, gpu), gpu), routed=True)


def _is_precise(problem: Problem, gpu: Gpu) -> bool:
    return hi_lo_parts(problem.x_dtype, gpu) > 0 or not _may_round_weights(problem)


def _is_worth_routing(problem: Problem) -> bool:
    if not problem.gathered or problem.m != 1 or problem.matrices > tuning.MAX_ROUTED_MATRICES:
        return False
    return problem.items >= max(tuning.MIN_ROUTED_ITEMS_PER_MATRIX * problem.matrices, tuning.MIN_ROUTED_ITEMS)


def _suits_gemm(problem: Problem, routed: bool, gpu: Gpu) -> bool:
    is_split = problem.x_dtype == problem.out_dtype == mx.float32
    if problem.scaled or not (is_split or _may_round_weights(problem)) or not as_gemm(problem, routed).supports(gpu):
        return False
    most_for_others = tuning.MAX_TILED_FLOAT_ROWS if is_split else tuning.MAX_GEMV_COLUMNS
    return routed or (not problem.gathered and problem.items == 1 and problem.m > most_for_others)


def _fills_gpu(problem: Problem, plan: Plan, gpu: Gpu) -> bool:
    blocks = problem.items * ceil_div(problem.n, plan.block_rows) * ceil_div(problem.m, plan.tokens)
    return blocks >= tuning.MIN_BUSY_SHARE * gpu.processors


def _untransposed(problem: Problem, gpu: Gpu) -> Plan:
    routed = _is_worth_routing(problem)
    if not routed and problem.m <= tuning.MAX_VECMAT_ROWS:
        rounds = problem.m >= _METAL_ROUNDS_FROM and _may_round_weights(problem)
        return Plan("vecmat", columns=1 if problem.m == 1 else 4, warps=8, rows=8, precise=not rounds)
    if not problem.gathered:
        return Plan("library")
    if hi_lo_parts(problem.x_dtype, gpu) or not _may_round_weights(problem) or problem.k % 32:
        return Plan("vecmat", columns=8, warps=8, rows=8, routed=routed)
    mean_rows = problem.items // problem.matrices if routed else problem.m
    columns = 32 if mean_rows <= tuning.MAX_NARROW_TRANSPOSED_ROWS else 64
    return Plan("transposed", columns=columns, warps=4, rows=64, blocks=2, precise=False, routed=routed)


def _may_round_weights(problem: Problem) -> bool:
    return problem.x_dtype == problem.out_dtype and problem.format.may_round_to(problem.x_dtype)


def _matmul(columns: int, parts: int, precise: bool, gpu: Gpu) -> Plan:
    # Precise tiles hold a second set of sums, and sm_75 has little shared memory.
    widest = 64 if precise or gpu.arch < 80 else 128
    tile = min(_next_size(columns, (32, 64, 128)), widest)
    depth = 128 if gpu.shared_bytes > 128 * 1024 else 64
    return Plan("matmul", parts, tile, warps=4, rows=32, depth=depth, blocks=2, precise=precise, hopper=gpu.hopper)


def _gemv(problem: Problem, columns: int, parts: int, gpu: Gpu) -> Plan:
    tile = columns if problem.m == 1 else _next_size(columns, (8, 16, 32))
    resident = 2 if tile < 32 else 1
    items = problem.items * ceil_div(columns, tile)
    plan = share_rows(problem.format, problem.n, problem.k, tile, resident * gpu.processors // items)
    # Where each warp has only a tile or two, a single stage starts sooner.
    is_brief = tile <= 8 and plan.tiles * ceil_div(problem.k, plan.depth) <= 2 * plan.warps
    room = 0 if is_brief else gpu.shared_bytes // resident - tuning.GEMV_RESERVED_BYTES
    return replace(with_stages(plan, problem.format, room), hi_lo_parts=parts, blocks=resident)


def _next_size(wanted: int, sizes: tuple[int, ...]) -> int:
    """Return the first of ``sizes`` that holds ``wanted``, or else the last."""
    return next((size for size in sizes if size >= wanted), sizes[-1])


def share_rows(format: Format, n: int, k: int, columns: int, blocks: int) -> Plan:
    """Deal one matrix out to about ``blocks`` blocks of ``gemv.cuh``, so that each warp has the fewest warp tiles."""
    rows, depth = (16, 256) if columns <= 8 else (32, 128)  # More rows per warp read x fewer times.
    if warp_tile_bytes(format, rows, depth) > tuning.MAX_WARP_TILE_BYTES:
        depth = 64 if format == DENSE else depth // 2
    plan = Plan("gemv", columns=columns, warps=8, rows=rows, depth=depth)
    wanted_tiles = ceil_div(ceil_div(n, rows), max(blocks, 1))
    tiles_along_k = ceil_div(k, depth)
    max_sums = max(tuning.GEMV_SUMS_BYTES // sums_bytes(plan), plan.warps)

    def waves(split_k: int) -> int:
        return ceil_div(wanted_tiles, max_sums // split_k)

    def cost(split_k: int) -> int:
        turns = ceil_div(ceil_div(wanted_tiles, waves(split_k)) * split_k, plan.warps)
        return waves(split_k) * (turns * ceil_div(tiles_along_k, split_k) + tuning.GEMV_WAVE_TILES)

    split_k = min((split_k for split_k in (8, 4, 2, 1) if split_k < 2 * tiles_along_k), key=cost)
    return replace(plan, split_k=split_k, tiles=ceil_div(wanted_tiles, waves(split_k)))


def with_stages(plan: Plan, format: Format, room: int) -> Plan:
    """Give each warp as many tiles in flight as ``room`` bytes of shared memory allow, and at least one."""
    stage_bytes = plan.warps * warp_tile_bytes(format, plan.rows, plan.depth)
    fitting = (room - shared_bytes(plan, format)) // stage_bytes
    return replace(plan, stages=min(max(fitting, 1), tuning.GEMV_STAGES))
