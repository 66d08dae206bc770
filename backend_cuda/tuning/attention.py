"""How attention over a prompt is tiled."""

from dataclasses import dataclass

from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu

TALL_ROWS, SHORT_ROWS = 128, 64
"""The queries of a tile. Tall tiles read the keys half as often, and short ones give more multiprocessors work."""
STAGES = 2
"""Steps of keys and values in shared memory. A third does not fit beside the widest heads."""
SPLIT_ABOVE = 1024
"""Keys are split among blocks only past this many, since joining the parts takes another launch."""
MIN_SPLIT = 256
"""The fewest keys in a part. A shorter one would not repay loading its queries and storing its sums."""
MAX_SPLITS = 16
"""The kernel that joins the parts holds them all in registers."""
MERGE_THREADS = 128
_SPARE_BYTES = 1024  # For barriers, or for the scales of keys and values.
MIN_CUDNN_FLOPS = 2e11
"""Unmasked attention goes to cuDNN from this much work in one call. On an H100 it is then 5% faster, and reads any
layout with no copy. Below, it saves a few microseconds at most, and takes 60 ms to plan each shape."""


@dataclass(frozen=True)
class Tiling:
    """A block scores ``rows`` queries against ``keys`` keys at a step, and holds ``stages`` steps' keys and values.

    Unless ``parts`` is 0, each operand is split into that many float16 values.
    """

    rows: int
    keys: int
    stages: int
    wgmma: bool
    parts: int = 0

    @property
    def is_persistent(self) -> bool:
        return self.wgmma and not self.parts

    @property
    def threads(self) -> int:
        return 2 * self.rows + 128 * self.is_persistent

    def padded(self, dv: int) -> int:
        """Return the columns of values that are multiplied. Past 96, they go 64 at a time."""
        return _rounded_up(dv, 64 if dv > 96 else 16)

    def shared_bytes(self, dk: int, dv: int) -> int:
        dk, dv = _rounded_up(dk, 64), _rounded_up(dv, 64)
        queries, stages = 2 * self.rows * dk, 2 * self.stages * self.keys * (dk + dv)
        if self.parts:
            return self.parts * stages + _SPARE_BYTES
        return queries + stages + _SPARE_BYTES if self.wgmma else max(queries, stages)


def _rounded_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def tiling(rows: int, sequences: int, dk: int, dv: int, parts: int, gpu: Gpu) -> Tiling:
    """A step takes as many keys as the registers hold beside the outputs."""
    dk, dv = _rounded_up(dk, 64), _rounded_up(dv, 64)
    fills_gpu = sequences * ceil_div(rows, SHORT_ROWS) > gpu.processors
    tile_rows = TALL_ROWS if fills_gpu and rows > SHORT_ROWS else SHORT_ROWS
    if parts:
        return Tiling(tile_rows, 64 if dk + dv <= 128 else 32 if dk + dv <= 320 else 16, 1, gpu.hopper, parts)
    if not gpu.hopper:
        return Tiling(tile_rows, 64 if dk + dv <= 256 else 32, STAGES, False)
    return Tiling(tile_rows, 128 if dk <= 192 and dv <= 128 else 64, STAGES, True)


def max_splits(tiles: int, tiling: Tiling, gpu: Gpu) -> int:
    """A block that splits its operands has few loads in flight, so a multiprocessor takes two short ones."""
    resident = 2 if tiling.parts and tiling.rows == SHORT_ROWS else 1
    return max(1, min(resident * gpu.processors // tiles, MAX_SPLITS))
