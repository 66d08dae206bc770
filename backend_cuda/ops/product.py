"""Run a quantized product on the GPU by its plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.ops.dequantize import Packed, expand
from backend_cuda.ops.formats import cast
from backend_cuda.ops.layout import Layout
from backend_cuda.ops.plan import Plan, pairing, shared_bytes
from backend_cuda.ops.rows import copy_rows
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Kernel, Launch, ceil_div, grid, kernel
from backend_cuda.runtime.probe import Gpu

SCRATCH_BYTES = 256 << 20
"""The most that a library product dequantizes at a time, unless one row of each matrix is more."""


class Operands(NamedTuple):
    x: mx.array
    w: mx.array
    scales: mx.array
    biases: mx.array | None
    lhs: mx.array | None
    rhs: mx.array | None
    global_scale: mx.array | None


def split(x: mx.array, terms: int, gpu: Gpu, stream: Stream) -> list[mx.array]:
    """Return ``terms`` rows of f16 for each row of ``x``, and each row's scale."""
    rows, k, threads = prod(x.shape[:-1]), x.shape[-1], 256
    return kernel("gemm/split", gpu, X=x.dtype, TERMS=terms, THREADS=threads)(
        [x], [(rows, terms, k), (rows,)], [mx.float16, mx.float32], [rows, k],
        blocks=grid(1, rows), threads=threads, stream=stream,
    )  # fmt: skip


@dataclass(frozen=True)
class Product:
    """A product of fixed shapes, ready to launch. ``scaled`` means that its operands have a global scale."""

    layout: Layout
    plan: Plan
    gpu: Gpu
    stream: Stream = None
    scaled: bool = False

    def __call__(self, operands: Operands) -> mx.array:
        layout, plan, problem, stream = self.layout, self.plan, self.layout.problem, self.stream
        x, w, scales, biases, lhs, rhs, global_scale = operands
        x = cast(x, problem.x_dtype, stream)
        scales, biases = (cast(each, problem.format.scale_dtype, stream) for each in (scales, biases))
        if plan.kernel == "library":
            return self._by_library(x, w, scales, biases, stream)
        x, row_scales = split(x, plan.terms, self.gpu, stream) if plan.terms else (x, x)
        optional = {"row_scales": row_scales, "global_scales": global_scale}
        for name, side, indices in (("lhs", layout.left, lhs), ("rhs", layout.right, rhs)):
            optional[name] = side.table(indices, layout.batch, stream) if name in self._optional else None
        if plan.routed:
            optional["order"], optional["groups"] = self._route(optional["rhs"], stream)
        return self._launch([x, w, scales, scales if biases is None else biases, *map(optional.get, self._optional)])[0]

    def shortcut(self, like: Operands) -> Callable[..., mx.array] | None:
        """Return this product as a bare launch, if operands of these types and shapes need nothing done to them."""
        layout, problem = self.layout, self.layout.problem
        typed = {each.dtype for each in (like.scales, like.biases) if each is not None} == {problem.format.scale_dtype}
        is_table = like.rhs is not None and (like.rhs.itemsize, like.rhs.shape) == (4, layout.batch)
        gathers = list(self._optional) == ["rhs"] and is_table
        plain = self.plan.kernel != "library" and (gathers or not self._optional)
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
        inputs = {
            "lhs": not layout.left.repeat and "u32",
            "rhs": (plan.routed or not layout.right.repeat) and "u32",
            "row_scales": plan.terms and "float",
            "global_scales": self.scaled and "float",
            "order": plan.routed and "u32",
            "groups": plan.routed and "Words4",
        }
        return {name: kind for name, kind in inputs.items() if isinstance(kind, str)}

    @cached_property
    def _row_blocks(self) -> int:
        problem, plan = self.layout.problem, self.plan
        if plan.routed:
            return problem.items // plan.tokens + problem.matrices
        return problem.items * ceil_div(problem.m, plan.tokens)

    def _scalars(self) -> tuple[int, ...]:
        problem, left, right = self.layout.problem, self.layout.left, self.layout.right
        sizes = [problem.items, problem.m, problem.n, left.repeat, left.count, right.repeat, right.count]
        routed = self._row_blocks * self.plan.routed
        few = [self.plan.block_rows, self.plan.split_k.bit_length() - 1]
        own = {"gemv": few, "matmul": [routed]}.get(self.plan.kernel, [routed, problem.k])
        return (*sizes, int(self.scaled), *own)

    @cached_property
    def kernel(self) -> Kernel:
        problem, plan = self.layout.problem, self.plan
        x_dtype = mx.float16 if plan.terms else problem.x_dtype
        return kernel(
            f"gemm/{plan.kernel}",
            self.gpu,
            FORMAT=problem.format,
            OPTIONAL_INPUTS="".join(f", const {kind}* {name}" for name, kind in self._optional.items()),
            X=x_dtype,
            OUT=problem.out_dtype,
            TERMS=plan.terms,
            COLUMNS=plan.columns,
            WARPS=plan.warps,
            ROWS=plan.rows,
            DEPTH=plan.depth,
            STAGES=plan.stages,
            K=0 if plan.kernel == "vecmat" else problem.k if problem.transpose else problem.n,  # A row of w.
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
        return self.kernel.bound(
            (self.layout.out_shape,),
            (problem.out_dtype,),
            self._scalars(),
            repeated=repeated,
            blocks=grid(ceil_div(problem.n, plan.block_rows), self._row_blocks),
            threads=32 * plan.warps,
            shared=shared_bytes(plan, problem.format),
            stream=self.stream,
        )

    def _route(self, rhs: mx.array, stream: Stream) -> list[mx.array]:
        problem, threads = self.layout.problem, 512
        return kernel("gemm/route", self.gpu, THREADS=threads)(
            [rhs], [(problem.items,), (self._row_blocks, 4)], [mx.uint32] * 2, [problem.items, self.plan.tokens],
            blocks=(problem.matrices,), threads=threads, stream=stream,
        )  # fmt: skip

    def _by_library(
        self, x: mx.array, w: mx.array, scales: mx.array, biases: mx.array | None, stream: Stream
    ) -> mx.array:
        problem = self.layout.problem
        # cuBLAS fails on a view at an odd offset, and only a kernel can see an array's offset.
        x = copy_rows(x, self.gpu, stream) if x.dtype == problem.out_dtype else cast(x, problem.out_dtype, stream)
        # Cut along the output, in whole groups and tiles.
        step = max(SCRATCH_BYTES // (problem.matrices * problem.k * x.itemsize) // 128, 1) * 128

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
