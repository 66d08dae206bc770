"""The Hopper GEMM: ``x @ w.T`` for any number of tokens, dense or grouped by expert."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.ops.formats import DENSE, FLOATS, Format
from backend_cuda.ops.gemm_routing import Routing
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

MAX_MATRICES = 4
INTERLEAVED_BLOCK = 64
SUMMED_COLUMNS = 64
_THREADS = 384  # A producer warpgroup and two consumers.
_WINDOW_PITCH = 20  # The most bytes of a row's scales, or of its biases, in a Window.
_BOOKKEEPING_BYTES = 3072  # Assignments and barriers.
_ROW_SCALES_BYTES = 4096  # In the assignments, where x is split.
_DENSE_K_MULTIPLE = 8  # Rows of weights and of x are copied in pieces of 16 bytes.


class Epilogue(NamedTuple):
    """C++ that joins two products' float32 sums into one result.

    ``parameters`` are further inputs of the kernel, such as ``const bf16* __restrict__ in0``. ``body`` ends in a
    ``return``, and sees them, ``first``, ``second``, ``column``, ``expert`` and ``generated/elements.cuh``.
    """

    parameters: tuple[str, ...]
    body: str


class Tiling(NamedTuple):
    """A tile is ``tokens`` rows of x by ``weight_rows`` rows of weights, over one of ``splits`` parts of K."""

    tokens: int
    weight_rows: int
    splits: int = 1
    depth: int = tuning.STAGE_DEPTHS[0]

    @property
    def token_step(self) -> int:
        return min(self.tokens, tuning.TOKEN_STEP)


@dataclass(frozen=True)
class Gemm:
    """Products of x with one to four matrices of ``widths`` rows, whose results lie side by side.

    With ``experts``, each matrix is a stack, and a routing picks each row's. There are ``per_token`` rows for a token,
    and row r reads ``x[r // x_repeats]``, or if ``indexed`` the row of x that a last extra input names. An ``epilogue``
    joins two matrices' results into one. ``may_split`` allows split-K. Inputs are aligned to 16 bytes, unless they may
    be ``views``. The columns of x, and those of an epilogue's result, may be interleaved: see ``gemm/interleave.cuh``.

    ``DENSE`` matrices are of ``weight_dtype``. For float32 results, x is a ``HiLoSplit``, whose scales are a last extra
    input, and each ``DENSE`` matrix that is not float16 is followed by the scales of its own ``HiLoSplit``.
    """

    format: Format
    dtype: mx.Dtype
    k: int
    widths: tuple[int, ...]
    experts: int = 0
    per_token: int = 1
    x_repeats: int = 1
    epilogue: Epilogue | None = None
    may_split: bool = False
    views: bool = False
    indexed: bool = False
    interleaved_x: bool = False
    interleaved_out: bool = False
    weight_dtype: mx.Dtype | None = None

    def supports(self, gpu: Gpu) -> bool:
        if not (gpu.hopper and 0 < len(self.widths) <= MAX_MATRICES and min(self.k, *self.widths) > 0):
            return False
        if self.format == DENSE:
            is_typed = self.dtype in FLOATS and self.weight_dtype in (FLOATS if self.x_parts > 1 else [self.dtype])
            return is_typed and self.k % _DENSE_K_MULTIPLE == 0 and not (self.experts or self.views)
        whole_pieces = self.k % 64 == 0 and self.k * self.format.bits % 128 == 0
        if self.x_parts > 1:
            has_whole_groups = self.format.mode == "affine" and self.format.group_size % SUMMED_COLUMNS == 0
            return whole_pieces and has_whole_groups and self.format.bits in (4, 8) and not self.experts
        return whole_pieces and self.format.may_round_to(self.dtype) and self.experts <= tuning.MAX_ROUTED_MATRICES

    @property
    def x_parts(self) -> int:
        return 2 if self.dtype == mx.float32 else 1

    @property
    def scales_weights(self) -> bool:
        return self.format == DENSE and self.x_parts > 1 and self.weight_dtype != mx.float16

    @property
    def bits(self) -> int:
        return 8 * self.weight_dtype.size if self.weight_dtype else self.format.bits

    @property
    def can_interleave(self) -> bool:
        return self.format.bits == 4 and self.x_parts == 1

    def bind(self, max_tokens: int, gpu: Gpu) -> "BoundGemm":
        """Choose the tiles for up to ``max_tokens``. Nothing is compiled."""
        return _bind(self, max_tokens, gpu)

    @property
    def out_width(self) -> int:
        return self.widths[0] if self.epilogue else sum(self.widths)


@dataclass(frozen=True)
class BoundGemm:
    """A :class:`Gemm` that is ready to launch."""

    gemm: Gemm
    max_rows: int
    tiling: Tiling
    gpu: Gpu

    def __call__(
        self,
        x: mx.array,
        weights: Sequence[mx.array],
        integers: mx.array | None,
        tables: Sequence[mx.array] = (),
        extras: Sequence[mx.array] = (),
        *,
        shape: tuple[int, ...] | None = None,
        stream: Stream = None,
    ) -> mx.array:
        """Return ``[max_rows, width]``, or float32 partial sums ``[splits, max_rows, width]``, or either as ``shape``.

        ``weights`` are each matrix's codes, scales and any biases. Only the rows of the first ``integers[0]`` tokens
        are read and written, or all if ``integers`` is ``None``. ``tables`` come from :attr:`routing`.
        """
        gemm = self.gemm
        widths = gemm.widths + (0,) * (MAX_MATRICES - len(gemm.widths))
        per_token = 0 if integers is None else gemm.per_token
        max_groups = self.routing.max_groups if self.routing else 0
        splits = (self.splits,) if self.splits > 1 else ()
        x_count = x.size // gemm.k if gemm.indexed else 0
        # A grouped product learns its rows from the table alone.
        rows_from = tables[0] if self.routing else x if integers is None else integers
        return self.kernel(
            [x, *weights, rows_from, *extras],
            [shape or (*splits, self.max_rows, gemm.out_width)],
            [self._out_dtype],
            [*widths, gemm.out_width, per_token, self.max_rows, max_groups, gemm.x_repeats, x_count, self.splits],
            blocks=(min(self._column_tiles * self._max_groups * self.splits, self.gpu.processors),),
            threads=_THREADS,
            shared=self.shared_bytes,
            stream=stream,
        )[0]

    @property
    def splits(self) -> int:
        return self.tiling.splits

    @cached_property
    def routing(self) -> Routing | None:
        gemm, tiling = self.gemm, self.tiling
        if not gemm.experts:
            return None
        return Routing(gemm.experts, self.max_rows, gemm.per_token, tiling.tokens, tiling.token_step, self.gpu)

    @cached_property
    def kernel(self) -> Kernel:
        gemm, tiling = self.gemm, self.tiling
        epilogue = gemm.epilogue or Epilogue((), "return first;")
        extra_parameters = "".join(f", {parameter}" for parameter in epilogue.parameters)
        extra_names = [re.split(r"\W", parameter.strip())[-1] for parameter in epilogue.parameters]
        weight_parameters, weight_matrices = _weight_declarations(gemm)
        half = mx.float16 if gemm.x_parts > 1 else gemm.dtype
        own_parameters = ", const u32* x_indices" * gemm.indexed + ", const float* x_scales" * (gemm.x_parts > 1)
        product = kernel(
            "gemm/gemm",
            self.gpu,
            FORMAT=gemm.format,
            H=half,
            W=gemm.weight_dtype or half,
            X_PARTS=gemm.x_parts,
            OUT=self._out_dtype,
            K=gemm.k,
            MATRICES=len(gemm.widths),
            WEIGHT_PARAMETERS=weight_parameters,
            WEIGHT_MATRICES=weight_matrices,
            GATED=gemm.epilogue is not None,
            EXTRA_PARAMETERS=extra_parameters + own_parameters,
            EXTRA_ARGUMENTS="".join(f", {name}" for name in extra_names),
            ROUTED=gemm.experts > 0,
            INDEXED=gemm.indexed,
            INTERLEAVED_X=gemm.interleaved_x,
            INTERLEAVED_OUT=gemm.interleaved_out,
            WHOLE=all(width % 4 == 0 for width in gemm.widths),
            VIEWS=gemm.views,
            TOKENS=tiling.tokens,
            TOKEN_STEP=tiling.token_step,
            WGMMA_TILES=tiling.weight_rows // 128,
            BATCH=self._batch,
            DEPTH=tiling.depth,
            STAGES=self.stages,
            WINDOWS=self._windows,
            ASSIGNMENTS=tuning.ASSIGNMENTS,
            BAND=tuning.BAND,
            SHARED=self.shared_bytes,
        )
        lines = [
            '#include "generated/elements.cuh"' if gemm.epilogue else '#include "scalars.cuh"',
            f"DEVICE float epilogue(float first, float second, u32 column, u32 expert{extra_parameters}) {{",
            epilogue.body,
            "}",
            product.source,
        ]
        return Kernel(product.label, "\n".join(lines), self.gpu)

    @property
    def stages(self) -> int:
        return min((self.gpu.shared_bytes - self._other_bytes) // self._stage_bytes, tuning.MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._other_bytes

    def cycles(self) -> float:
        """Estimate the time for all ``max_rows``."""
        gemm, tiling = self.gemm, self.tiling
        matrices = min(gemm.experts, self.max_rows) or 1
        groups = matrices * ceil_div(self.max_rows, matrices * tiling.tokens)
        tokens = ceil_div(self.max_rows, groups * tiling.token_step) * tiling.token_step
        waves = ceil_div(self._column_tiles * groups * tiling.splits, self.gpu.processors)

        multiplying = tiling.weight_rows * tiling.depth / (64 * 16) * self._wgmma_cycles(tokens)
        loading = self._stage_bytes / tuning.L2_BYTES_PER_CYCLE
        stages = ceil_div(gemm.k, tiling.depth * tiling.splits)
        busiest = waves * (stages * (max(multiplying, loading) + tuning.STAGE_CYCLES) + tuning.TILE_CYCLES)

        bytes_per_cycle = tuning.MEMORY_BYTES_PER_CYCLE * self.gpu.processors
        weight_bytes = matrices * sum(gemm.widths) * gemm.k * gemm.bits / 8
        partial_bytes = 4 * tiling.splits * self.max_rows * gemm.out_width if tiling.splits > 1 else 0
        return max(busiest, weight_bytes / bytes_per_cycle) + partial_bytes / bytes_per_cycle

    def _wgmma_cycles(self, tokens: int) -> float:
        """For 64 x 16 weights."""
        gemm = self.gemm
        products = gemm.x_parts + (gemm.bits == 32)
        return products * tokens / 2 + tuning.DECODE_CYCLES * (gemm.format != DENSE or gemm.scales_weights)

    @property
    def _batch(self) -> int:
        """The steps to decode at once. Beside a wide tile's sums, only the lightest decoder has room for two."""
        gemm = self.gemm
        is_lightest = gemm.interleaved_x and gemm.format.mode == "affine" and gemm.format.group_size >= 64
        return 2 if is_lightest or gemm.x_parts > 1 or self.tiling.tokens <= tuning.MAX_NARROW_TOKENS else 1

    @property
    def _out_dtype(self) -> mx.Dtype:
        return mx.float32 if self.splits > 1 else self.gemm.dtype

    @property
    def _column_tiles(self) -> int:
        if self.gemm.epilogue:
            return ceil_div(2 * self.gemm.out_width, self.tiling.weight_rows)
        return sum(ceil_div(width, self.tiling.weight_rows) for width in self.gemm.widths)

    @property
    def _max_groups(self) -> int:
        return self.routing.max_groups if self.routing else ceil_div(self.max_rows, self.tiling.tokens)

    @property
    def _stage_bytes(self) -> int:
        gemm, tiling = self.gemm, self.tiling
        sums = 1024 if gemm.x_parts > 1 and gemm.format != DENSE else 0
        return tiling.depth * (2 * gemm.x_parts * tiling.tokens + tiling.weight_rows * gemm.bits // 8) + sums

    @property
    def _other_bytes(self) -> int:
        planes = 2 if self.gemm.format.mode == "affine" else 1
        windows = self._windows * planes * self.tiling.weight_rows * _WINDOW_PITCH
        return ceil_div(windows, 1024) * 1024 + _BOOKKEEPING_BYTES + _ROW_SCALES_BYTES * (self.gemm.x_parts > 1)

    @property
    def _windows(self) -> int:
        return 1 if self.gemm.format == DENSE else tuning.SCALE_WINDOWS


@lru_cache(maxsize=4096)
def _bind(gemm: Gemm, max_tokens: int, gpu: Gpu) -> BoundGemm:
    max_rows = max_tokens * gemm.per_token
    if gemm.experts:  # This depends on the routes alone, so that all products of a layer share their tables.
        token_tiles = [_token_tile(min(tuning.GROUP_SLACK * max_rows / gemm.experts, max_rows))]
    else:
        token_tiles = [tokens for tokens in tuning.TOKEN_TILES if tokens <= _token_tile(max_rows)]
    may_split = gemm.may_split and gemm.epilogue is None
    candidates = [
        BoundGemm(gemm, max_rows, Tiling(tokens, weight_rows, splits, depth), gpu)
        for tokens in reversed(token_tiles)
        for depth in _depths(gemm, tokens)
        for splits in range(1, 1 + min(tuning.MAX_SPLITS if may_split else 1, ceil_div(gemm.k, depth)))
        for weight_rows in ((256, 128) if gemm.x_parts == 1 else (128,))
    ]
    return min(candidates, key=BoundGemm.cycles)


def _depths(gemm: Gemm, tokens: int) -> Sequence[int]:
    """Return the depths at which several stages fit in shared memory."""
    if gemm.format == DENSE or gemm.x_parts > 1:
        return (tuning.SHALLOW_STAGE_DEPTH,)
    is_light = tokens <= tuning.MAX_NARROW_TOKENS and gemm.format.bits <= 4
    return tuning.STAGE_DEPTHS if is_light else tuning.STAGE_DEPTHS[:1]


def _token_tile(rows: float) -> int:
    """Return the smallest tile that holds ``rows``, or else the largest."""
    return next((tokens for tokens in tuning.TOKEN_TILES if tokens >= rows), tuning.TOKEN_TILES[-1])


def _weight_declarations(gemm: Gemm) -> tuple[str, str]:
    """Return the kernel's parameters for the weights, and their initializers as a list of ``Matrix``."""
    parameters, initializers = [], []
    for i in range(len(gemm.widths)):
        codes = f"codes{i}"
        scales = f"scales{i}" if gemm.format != DENSE or gemm.scales_weights else codes
        biases = f"biases{i}" if gemm.format.mode == "affine" else scales
        parameters += [f"const u8* {name}" for name in dict.fromkeys((codes, scales, biases))]
        initializers.append(f"{{{codes}, {scales}, {biases}}}")
    return ", ".join(parameters), ", ".join(initializers)
