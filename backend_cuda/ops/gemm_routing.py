"""Group a product's rows by expert, so that a tile's rows share one matrix."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import gemm as tuning

_GROUP_WORDS = 2  # The size of RowGroup.
_TALLY_BYTES = 16


@dataclass(frozen=True)
class Routing:
    """Makes groups of at most ``limit`` rows. All but an expert's last hold a multiple of ``step``."""

    experts: int
    max_rows: int
    per_token: int
    limit: int
    step: int
    gpu: Gpu

    @property
    def max_groups(self) -> int:
        """The groups in the table. The last is always empty."""
        return self.max_rows // self.limit + min(self.experts, self.max_rows) + 1

    @cached_property
    def kernel(self) -> Kernel:
        return kernel("gemm/route", self.gpu, MAX_THREADS=tuning.ROUTING_THREADS, LIMIT=self.limit, STEP=self.step)

    def __call__(self, routes: mx.array, integers: mx.array | None, stream: Stream = None) -> list[mx.array]:
        """Return the tables for the first ``integers[0]`` tokens, or for all rows if ``integers`` is ``None``."""
        per_token = 0 if integers is None else self.per_token
        threads = min(ceil_div(self.max_rows, 32) * 32, tuning.ROUTING_THREADS)
        return self.kernel(
            [routes, routes if integers is None else integers],
            [(self.max_groups * (_GROUP_WORDS + self.limit),)],
            [mx.uint32],
            [per_token, self.max_rows, self.experts, self.max_groups],
            blocks=(ceil_div(self.max_rows, threads),),
            threads=threads,
            shared=_TALLY_BYTES * (self.experts + 1),
            stream=stream,
        )
