"""Run a quantized product on the GPU by its plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.ops.dequantize import Packed, expand
from backend_cuda.ops.formats import DENSE, cast
from backend_cuda.ops.gemm import SUMMED_COLUMNS, BoundGemm, Gemm
from backend_cuda.ops.gemm_routing import Routing
from backend_cuda.ops.layout import Layout
from backend_cuda.ops.plan import Plan, as_gemm, pairing, shared_bytes
from backend_cuda.ops.rows import copy_rows
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Kernel, Launch, ceil_div, grid, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

_SPLIT_THREADS = 256


class Operands(NamedTuple):
    x: mx.array
    w: mx.array
    scales: mx.array
    biases: mx.array | None
    lhs: mx.array | None
    rhs: mx.array | None
    global_scale: mx.array | None


@dataclass(frozen=True)
class HiLoSplit:
    """Makes ``parts`` rows of f16 for each row of x, and each row's scale. ``per_token`` is as in :class:`Product`.

    If ``summed``, the scales are followed by the sums that the GEMM needs for affine weights.
    """

    dtype: mx.Dtype
    parts: int
    k: int
    per_token: int = 0
    summed: bool = False

    @staticmethod
    def for_gemm(gemm: Gemm, per_token: int = 0) -> "HiLoSplit":
        return HiLoSplit(gemm.dtype, gemm.x_parts, gemm.k, per_token, summed=gemm.format != DENSE)

    def kernel(self, gpu: Gpu) -> Kernel:
        options = {"THREADS": _SPLIT_THREADS, "PER_TOKEN": self.per_token, "SUMMED": self.summed}
        return kernel("gemm/split", gpu, X=self.dtype, PARTS=self.parts, **options)

    def __call__(self, x: mx.array, integers: mx.array, rows: int, gpu: Gpu, stream: Stream = None) -> list[mx.array]:
        scales = (1 + self.k // SUMMED_COLUMNS, rows) if self.summed else (rows,)
        return self.kernel(gpu)(
            [x, integers], [(rows, self.parts, self.k), scales], [mx.float16, mx.float32], [rows, self.k],
            blocks=grid(1, rows), threads=_SPLIT_THREADS, stream=stream,
        )  # fmt: skip


@dataclass(frozen=True)
class Product:
    """A product of fixed shapes, ready to launch.

    In a compiled prompt those shapes are a bucket's, and only ``per_token`` rows for each real token are multiplied.
    """

    layout: Layout
    plan: Plan
    gpu: Gpu
    stream: Stream = None
    per_token: int = 0

    def __call__(self, operands: Operands) -> mx.array:
        layout, plan, problem, stream = self.layout, self.plan, self.layout.problem, self.stream
        x, w, scales, biases, lhs, rhs, global_scale = operands
        x = cast(x, problem.x_dtype, stream)
        scales, biases = (cast(each, problem.format.scale_dtype, stream) for each in (scales, biases))
        if plan.kernel == "library":
            return self._by_library(x, w, scales, biases, stream)
        if plan.kernel == "gemm":
            return self._by_gemm(x, [w, scales] if biases is None else [w, scales, biases], lhs, rhs)

        optional = {"global_scales": global_scale}
        if plan.hi_lo_parts:
            split = HiLoSplit(x.dtype, plan.hi_lo_parts, x.shape[-1])
            x, optional["row_scales"] = split(x, x, prod(x.shape[:-1]), self.gpu, stream)
        if "lhs" in self._optional:
            optional["lhs"] = layout.left.table(lhs, layout.batch, stream)
        if plan.routed:
            [optional["routing_table"]] = self.routing(layout.right.table(rhs, layout.batch, stream), None, stream)
        elif "rhs" in self._optional:
            optional["rhs"] = layout.right.table(rhs, layout.batch, stream)
        return self._launch([x, w, scales, scales if biases is None else biases, *map(optional.get, self._optional)])[0]

    def launch(self, arrays: Sequence[mx.array]) -> list[mx.array]:
        """Take x, the codes, the scales, the biases or else the scales again, and then those of ``_optional``."""
        return self.kernel(arrays, *self._arguments, **self._options)

    def shortcut(self, like: Operands) -> Callable[..., mx.array] | None:
        """Return this product as a bare launch, if operands of these types and shapes need nothing done to them."""
        layout, problem = self.layout, self.layout.problem
        typed = {each.dtype for each in (like.scales, like.biases) if each is not None} == {problem.format.scale_dtype}
        is_table = like.rhs is not None and (like.rhs.itemsize, like.rhs.shape) == (4, layout.batch)
        gathers = list(self._optional) == ["rhs"] and is_table
        plain = self.plan.kernel not in ("library", "gemm") and (gathers or not self._optional)
        if not (plain and typed and like.x.dtype == problem.x_dtype):
            return None
        launch = self._launch

        def run(x: mx.array, w: mx.array, scales: mx.array, biases: Any, _lhs: Any, rhs: Any, _scale: Any) -> mx.array:
            biases = scales if biases is None else biases
            return launch((x, w, scales, biases, rhs) if gathers else (x, w, scales, biases))[0]

        return run

    @cached_property
    def _optional(self) -> dict[str, str]:
        """Return the type of each input that the kernel takes after the weights."""
        layout, plan = self.layout, self.plan
        inputs = [
            ("lhs", "u32", not layout.left.repeat),
            ("rhs", "u32", not layout.right.repeat and not plan.routed),
            ("row_scales", "float", plan.hi_lo_parts > 0),
            ("global_scales", "float", layout.problem.scaled),
            ("routing_table", "u32", plan.routed),
            ("integers", "int", self.per_token > 0),
        ]
        return {name: c_type for name, c_type, is_needed in inputs if is_needed}

    @cached_property
    def routing(self) -> Routing:
        problem, tokens = self.layout.problem, self.plan.tokens
        return Routing(
            problem.matrices, problem.items, per_token=self.per_token or 1, limit=tokens, step=tokens, gpu=self.gpu
        )

    @cached_property
    def _row_blocks(self) -> int:
        problem, plan = self.layout.problem, self.plan
        return self.routing.max_groups if plan.routed else problem.items * ceil_div(problem.m, plan.tokens)

    def _scalars(self) -> tuple[int, ...]:
        problem, plan, left, right = self.layout.problem, self.plan, self.layout.left, self.layout.right
        sizes = problem.items, problem.m, problem.n
        common = (*sizes, left.repeat, left.count, right.repeat, right.count, int(problem.scaled))
        if plan.kernel == "gemv":
            return (*common, plan.block_rows, plan.split_k.bit_length() - 1)
        max_groups = self._row_blocks if plan.routed else 0
        return (*common, max_groups) if plan.kernel == "matmul" else (*common, max_groups, problem.k)

    @cached_property
    def kernel(self) -> Kernel:
        problem, plan = self.layout.problem, self.plan
        if plan.kernel == "gemm":
            return self._gemm.kernel
        x_dtype = mx.float16 if plan.hi_lo_parts else problem.x_dtype
        w_row = problem.k if problem.transpose else problem.n
        return kernel(
            f"gemm/{plan.kernel}",
            self.gpu,
            FORMAT=problem.format,
            OPTIONAL_INPUTS="".join(f", const {kind}* {name}" for name, kind in self._optional.items()),
            X=x_dtype,
            OUT=problem.out_dtype,
            HI_LO_PARTS=plan.hi_lo_parts,
            PER_TOKEN=self.per_token,
            COLUMNS=plan.columns,
            WARPS=plan.warps,
            ROWS=plan.rows,
            DEPTH=plan.depth,
            STAGES=plan.stages,
            K=0 if plan.kernel == "vecmat" else w_row,
            WHOLE=problem.transpose and problem.n % (plan.rows if plan.kernel == "gemv" else 8) == 0,
            PAIRED_AS=pairing(problem.format, x_dtype, problem.out_dtype),
            BLOCKS=plan.blocks,
            PRECISE=plan.precise,
            HOPPER=plan.hopper,
            SHARED=shared_bytes(plan, problem.format),
        )

    @cached_property
    def _launch(self) -> Launch:
        problem, plan = self.layout.problem, self.plan
        # The shapes of a decode step's weights recur. A prompt's and a quantized KV cache's do not.
        repeated = plan.kernel == "gemv" and (problem.gathered or problem.items == 1) and self.stream is None
        return self.kernel.bound(*self._arguments, repeated=repeated, **self._options)

    @cached_property
    def _arguments(self) -> tuple[Any, ...]:
        return (self.layout.out_shape,), (self.layout.problem.out_dtype,), self._scalars()

    @cached_property
    def _options(self) -> dict[str, Any]:
        problem, plan = self.layout.problem, self.plan
        return {
            "blocks": grid(ceil_div(problem.n, plan.block_rows), self._row_blocks),
            "threads": 32 * plan.warps,
            "shared": shared_bytes(plan, problem.format),
            "stream": self.stream,
        }

    @cached_property
    def _gemm(self) -> BoundGemm:
        problem, left = self.layout.problem, self.layout.left
        gemm = as_gemm(problem, self.plan.routed)
        if left.count * left.repeat == problem.items:  # Each row of x serves a run of neighbouring items.
            gemm = replace(gemm, x_repeats=left.repeat)
        else:
            gemm = replace(gemm, indexed=True)
        return gemm.bind(problem.items * problem.m, self.gpu)

    def _by_gemm(self, x: mx.array, weights: list[mx.array], lhs: mx.array | None, rhs: mx.array | None) -> mx.array:
        layout, bound, stream = self.layout, self._gemm, self.stream
        tables = bound.routing(layout.right.table(rhs, layout.batch, stream), None, stream) if bound.routing else []
        extras = [layout.left.table(lhs, layout.batch, stream)] if bound.gemm.indexed else []
        if bound.gemm.x_parts > 1:
            x, *extras = HiLoSplit.for_gemm(bound.gemm)(x, x, bound.max_rows, self.gpu, stream)
        return bound(x, weights, None, tables, extras, shape=layout.out_shape, stream=stream)

    def _by_library(
        self, x: mx.array, w: mx.array, scales: mx.array, biases: mx.array | None, stream: Stream
    ) -> mx.array:
        problem = self.layout.problem
        # cuBLAS fails on a view at an odd offset, and only a kernel can see an array's offset.
        x = copy_rows(x, self.gpu, stream) if x.dtype == problem.out_dtype else cast(x, problem.out_dtype, stream)
        # Cut along the output, in whole groups and tiles.
        step = max(tuning.SCRATCH_BYTES // (problem.matrices * problem.k * x.itemsize) // 128, 1) * 128

        def part(array: mx.array | None, start: int) -> mx.array | None:
            if array is None:
                return None
            if array.ndim > x.ndim == 2:
                array = array[(0,) * (array.ndim - 2)]
            if step >= problem.n:
                return array
            if problem.transpose:
                return array[..., start : start + step, :]
            size = array.shape[-1]
            return array[..., start * size // problem.n : (start + step) * size // problem.n]

        outputs = [x]
        for start in range(0, problem.n, step):
            packed = Packed(part(w, start), part(scales, start), part(biases, start), None)
            dense = expand(packed, problem.format, x.dtype, self.gpu, stream, after=outputs[-1])
            dense = dense.swapaxes(-1, -2, stream=stream) if problem.transpose else dense
            outputs.append(mx.matmul(x, dense, stream=stream))
        return outputs[1] if len(outputs) == 2 else mx.concatenate(outputs[1:], axis=-1, stream=stream)
