"""Choose a kernel and its tiles for a quantized product. Pure: no arrays, no GPU."""

from dataclasses import dataclass, replace

import mlx.core as mx

from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu

MAX_STAGES = 2
SMALL_MATRIX = 1 << 22
_SUMS_BYTES = 17000
_METAL_ROUNDS_FROM = 4  # Rows of an untransposed product, from which Metal rounds each weight to half precision.


@dataclass(frozen=True)
class Problem:
    """``items`` products of ``m`` x ``k`` by ``k`` x ``n``, over a stack of ``matrices``.

    ``gathered`` means that index arrays, not broadcasting, pair the operands.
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


@dataclass(frozen=True)
class Plan:
    """A file of ``kernels/`` and its parameters, or ``"library"``: dequantize, then MLX's own matmul."""

    kernel: str
    terms: int = 0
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
        return self.columns // max(self.terms, 1)

    @property
    def block_rows(self) -> int:
        """Rows of w per block."""
        return (self.tiles or self.warps) * self.rows


def tensor_terms(dtype: mx.Dtype, gpu: Gpu) -> int:
    """Return how many f16 terms stand for one activation on tensor cores, or 0 if it can go as it is."""
    return 2 if dtype == mx.float32 else int(dtype == mx.bfloat16 and gpu.arch < 80)


def pairing(format: Format, x_dtype: mx.Dtype, out_dtype: mx.Dtype) -> str:
    """Return the fastest ``Pairing``. Lifting costs four bits of each float32 sum, which only bfloat16 has to spare."""
    if format.bits != 4:
        return "NEIGHBOURS"
    return "LIFTED" if format.mode == "affine" and x_dtype == out_dtype == mx.bfloat16 else "APART"


def slab_bytes(format: Format, rows: int, depth: int) -> int:
    """Return the size of ``Slab::Shared``."""
    pitch = ceil_div(depth * format.bits, 256) * 8 + {4: 0, 8: 8, 16: 0}.get(format.bits, 4)
    return ceil_div(4 * rows * pitch + 8 * max(depth // format.group_size, 1) * (rows + 2), 128) * 128


def shared_bytes(plan: Plan, format: Format) -> int:
    """Return the dynamic shared memory of a launch."""
    slab = slab_bytes(format, plan.rows, plan.depth)
    if plan.kernel == "matmul":
        return plan.columns * (4 * plan.depth + 8) + plan.warps * slab
    return plan.warps * plan.stages * slab + plan.tiles * plan.split_k * sums_bytes(plan)


def sums_bytes(plan: Plan) -> int:
    """Return the size of ``Sums``."""
    return 4 * plan.columns * (plan.rows + (plan.columns > 1))


def choose(problem: Problem, gpu: Gpu) -> Plan:
    """Return the fastest plan known for ``problem``."""
    if not problem.transpose:
        return _untransposed(problem, gpu)
    terms = tensor_terms(problem.x_dtype, gpu)
    width = max(terms, 1)
    precise = bool(terms) or not _may_round_weights(problem)
    if _is_worth_routing(problem):
        # Routing is uneven, so leave room above the mean: a second tile reads the matrix again.
        columns = 3 * width * problem.items // (2 * problem.matrices)
        return replace(_matmul(columns, terms, precise, gpu), routed=True)
    columns = problem.m * width
    largest = _matmul(columns, terms, precise, gpu)
    narrow = replace(largest, columns=min(largest.columns, 64))

    def fills_gpu(plan: Plan) -> bool:
        blocks = problem.items * ceil_div(problem.n, plan.block_rows) * ceil_div(problem.m, plan.tokens)
        return 4 * blocks >= 3 * gpu.processors

    tiled = next(filter(fills_gpu, (largest, narrow, replace(narrow, rows=16))), None)
    # The library takes three launches, which a small matrix does not repay where the tensor cores are this fast.
    is_small = largest.hopper and problem.n * problem.k <= SMALL_MATRIX
    if not (precise or problem.gathered or is_small) and problem.m > (256 if tiled else 96):
        return Plan("library")
    return tiled if tiled and columns > 16 else _gemv(problem, columns, terms, gpu)


def _is_worth_routing(problem: Problem) -> bool:
    return problem.gathered and problem.m == 1 and problem.items >= max(2 * problem.matrices, 64)


def _untransposed(problem: Problem, gpu: Gpu) -> Plan:
    routed = _is_worth_routing(problem)
    if not routed and problem.m <= 16:
        rounds = problem.m >= _METAL_ROUNDS_FROM and problem.x_dtype != mx.float32 and _may_round_weights(problem)
        return Plan("vecmat", columns=1 if problem.m == 1 else 4, warps=8, rows=8, precise=not rounds)
    if not problem.gathered:
        return Plan("library")
    if tensor_terms(problem.x_dtype, gpu) or not _may_round_weights(problem) or problem.k % 32:
        return Plan("vecmat", columns=8, warps=8, rows=8, routed=routed)
    columns = 32 if (problem.items // problem.matrices if routed else problem.m) <= 24 else 64
    return Plan("transposed", columns=columns, warps=4, rows=64, blocks=2, precise=False, routed=routed)


def _may_round_weights(problem: Problem) -> bool:
    """Rounding each weight to the output's type costs as much as rounding the output, given the range for it."""
    if problem.format.mode == "affine":
        return problem.x_dtype == problem.out_dtype == problem.format.scale_dtype
    return problem.x_dtype == mx.bfloat16 or problem.format.mode == "nvfp4"


def _matmul(columns: int, terms: int, precise: bool, gpu: Gpu) -> Plan:
    # Precise tiles hold a second set of sums, and sm_75 has little shared memory.
    tile = 32 if columns <= 32 else 64 if columns <= 64 or precise or gpu.arch < 80 else 128
    depth = 128 if gpu.shared_bytes > 128 * 1024 else 64
    return Plan("matmul", terms, tile, warps=4, rows=32, depth=depth, blocks=2, precise=precise, hopper=gpu.hopper)


def _gemv(problem: Problem, columns: int, terms: int, gpu: Gpu) -> Plan:
    tile = columns if problem.m == 1 else 8 if columns <= 8 else 16 if columns <= 16 else 32
    resident, items = 2 if tile < 32 else 1, problem.items * ceil_div(columns, tile)
    plan = share_rows(problem.format, problem.n, problem.k, tile, resident * gpu.processors // items)
    is_brief = tile <= 8 and plan.tiles * ceil_div(problem.k, plan.depth) <= 2 * plan.warps
    room = 0 if is_brief else gpu.shared_bytes // resident - 512  # A single stage starts sooner.
    return replace(with_stages(plan, problem.format, room), terms=terms, blocks=resident)


def share_rows(format: Format, n: int, k: int, columns: int, blocks: int) -> Plan:
    """Deal one matrix out to about ``blocks`` blocks of ``gemv.cuh``, so that each warp has the fewest slabs."""
    rows, depth = (16, 256) if columns <= 8 else (32, 128)  # More rows per warp read x fewer times.
    plan = Plan("gemv", columns=columns, warps=8, rows=rows, depth=depth)
    if slab_bytes(format, rows, depth) > 3600:
        plan = replace(plan, depth=64 if format == DENSE else depth // 2)
    wanted, slabs = ceil_div(ceil_div(n, rows), max(blocks, 1)), ceil_div(k, plan.depth)

    def option(split_k: int) -> tuple[int, int, int]:
        waves = ceil_div(wanted, max(_SUMS_BYTES // sums_bytes(plan), plan.warps) // split_k)
        tiles = ceil_div(wanted, waves)
        return waves * (ceil_div(tiles * split_k, plan.warps) * ceil_div(slabs, split_k) + 4), split_k, tiles

    _, split_k, tiles = min(
        (option(split_k) for split_k in (8, 4, 2, 1) if split_k < 2 * slabs), key=lambda each: each[0]
    )
    return replace(plan, split_k=split_k, tiles=tiles)


def with_stages(plan: Plan, format: Format, room: int) -> Plan:
    """Give each warp as many slabs in flight as ``room`` bytes of shared memory allow, and at least one."""
    spare = room - shared_bytes(plan, format)
    return replace(
        plan, stages=min(max(spare // (plan.warps * slab_bytes(format, plan.rows, plan.depth)), 1), MAX_STAGES)
    )
