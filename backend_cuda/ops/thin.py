"""``x @ w.T`` in a compiled prompt, for unquantized matrices with few rows or few columns: LoRA's factors and routers.

cuBLAS would take a launch for each matrix, which costs the host more than the product costs the GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

_THREADS, _SIDE = 256, 32
_VECTOR = 8
"""The elements that a lane loads or stores at once."""


def suits(dtype: mx.Dtype, k: int, width: int, gpu: Gpu) -> bool:
    is_thin = width <= tuning.MAX_THIN_WIDTH or k <= tuning.MAX_THIN_DEPTH
    return is_thin and dtype in FLOATS and not hi_lo_parts(dtype, gpu) and min(k, width) > 0 and k % _VECTOR == 0


@dataclass(frozen=True)
class ThinProducts:
    """Each matrix multiplies the ``k`` columns of x from its ``x_columns`` on. The results lie side by side.

    x is rounded to the weights' ``dtype`` first, unless the product ``is_wide``: x and the results are then float32,
    and the weights bfloat16. Every input is aligned to 16 bytes.
    """

    x_dtype: mx.Dtype
    dtype: mx.Dtype
    k: int
    x_pitch: int
    x_columns: tuple[int, ...]
    widths: tuple[int, ...]
    is_wide: bool = False

    @property
    def columns(self) -> list[int]:
        """Where each result begins, and then the output's width."""
        return [0, *accumulate(ceil_div(width, _VECTOR) * _VECTOR for width in self.widths)]

    def kernel(self, gpu: Gpu) -> Kernel:
        matrices = enumerate(zip(self.widths, self.x_columns, self.columns, strict=False))
        return kernel(
            "gemm/thin",
            gpu,
            X=self.x_dtype,
            H=self.dtype,
            OUT=self._out_dtype,
            K=self.k,
            X_PITCH=self.x_pitch,
            OUT_PITCH=self.columns[-1],
            THREADS=_THREADS,
            K_WARPS=self._k_warps,
            WEIGHT_PARAMETERS=", ".join(f"const H* __restrict__ w{i}" for i in range(len(self.widths))),
            MATRICES=", ".join(f"{{w{i}, {width}, {x}, {out}}}" for i, (width, x, out) in matrices),
        )

    def launch(self, arrays: Sequence[mx.array], max_tokens: int, gpu: Gpu) -> list[mx.array]:
        """Take the integers, x and the matrices. Only the first ``integers[0]`` rows are read and written."""
        block_columns = _SIDE * _THREADS // 32 // self._k_warps
        blocks = ceil_div(max_tokens, _SIDE), sum(ceil_div(width, block_columns) for width in self.widths)
        shape = max_tokens, self.columns[-1]
        return self.kernel(gpu)(arrays, [shape], [self._out_dtype], blocks=blocks, threads=_THREADS)

    @property
    def _out_dtype(self) -> mx.Dtype:
        return mx.float32 if self.is_wide else self.dtype

    @property
    def _k_warps(self) -> int:
        return 1 if self.k <= tuning.MAX_THIN_DEPTH else _THREADS // 32
