"""The sum over each sequence's tokens in a compiled prompt, with which encoders pool their rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import mlx.core as mx

from backend_cuda.runtime.launch import Kernel, Shape, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu

_WARPS = 16


@dataclass(frozen=True)
class SumTokens:
    """Each sequence's result has ``shape``. ``integers[length_slot]`` counts its tokens: in a batch, that is not 0."""

    dtype: mx.Dtype
    shape: Shape
    length_slot: int

    def kernel(self, gpu: Gpu) -> Kernel:
        return kernel("sum_tokens", gpu, T=self.dtype, WARPS=_WARPS, LENGTH_SLOT=self.length_slot)

    def launch(self, arrays: Sequence[mx.array], max_sequences: int, gpu: Gpu) -> list[mx.array]:
        """Take the integers and the rows."""
        width, shape = prod(self.shape), (max_sequences, *self.shape) if self.length_slot else self.shape
        blocks = ceil_div(width, 32), max_sequences
        return self.kernel(gpu)(arrays, [shape], [self.dtype], [width], blocks=blocks, threads=32 * _WARPS)
