"""A prompt's quantized products that the Hopper GEMM cannot take: those in float32, and those on other GPUs.

They run on the kernels that serve single calls, sized for a bucket of tokens.
"""

from dataclasses import dataclass
from functools import lru_cache

from backend_cuda.ops import plan
from backend_cuda.ops.gemm import Gemm
from backend_cuda.ops.layout import Layout, Selector
from backend_cuda.ops.product import HiLoSplit, Product
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

_MANY_TOKENS = 1 << 16


@dataclass(frozen=True)
class TiledLaunch:
    """It takes x or its hi/lo split, one matrix, and for experts a routing table. See ``Product.launch``."""

    gemm: Gemm

    def supports(self, gpu: Gpu) -> bool:
        """A product that cuBLAS serves better at some sizes stays eager."""
        gemm = self.gemm
        fits = gemm.k > 0 and gemm.widths[0] > 0 and gemm.experts <= tuning.MAX_ROUTED_MATRICES
        return fits and gemm.format.bits > 1 and self.bind(_MANY_TOKENS, gpu).plan.kernel in ("matmul", "gemv")

    def split(self, gpu: Gpu) -> HiLoSplit | None:
        gemm = self.gemm
        parts = plan.hi_lo_parts(gemm.dtype, gpu)
        return HiLoSplit(gemm.dtype, parts, gemm.k, gemm.per_token // gemm.x_repeats) if parts else None

    def bind(self, max_tokens: int, gpu: Gpu) -> Product:
        return _bind(self.gemm, max_tokens, gpu)


@lru_cache(maxsize=4096)
def _bind(gemm: Gemm, max_tokens: int, gpu: Gpu) -> Product:
    rows, [width] = max_tokens * gemm.per_token, gemm.widths
    if gemm.experts:
        problem = plan.Problem(gemm.format, gemm.dtype, gemm.dtype, True, 1, width, gemm.k, rows, gemm.experts, True)
        left, right = Selector((rows // gemm.x_repeats,), gemm.x_repeats), Selector((gemm.experts,), 0)
        chosen = plan.for_routed(problem, gpu)
    else:
        problem = plan.Problem(gemm.format, gemm.dtype, gemm.dtype, True, rows, width, gemm.k)
        left = right = Selector((), 1)
        chosen = plan.choose(problem, gpu)
    return Product(Layout(problem, (), (rows, width), left, right), chosen, gpu, per_token=gemm.per_token)
