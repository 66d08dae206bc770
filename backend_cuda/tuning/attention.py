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
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class Tiling:
    """A block scores ``rows`` queries against ``keys`` keys at a step, and holds ``stages`` steps' keys and values."""

    rows: int
    keys: int
    stages: int
    wgmma: bool

    @property
    def threads(self) -> int:
        return 2 * self.rows + 128 * self.wgmma

    def shared_bytes(self, dk: int, dv: int) -> int:
        padded = ceil_div(dk, 64) * 64
        queries, stages = 2 * self.rows * padded, 2 * self.stages * self.keys * (padded + dv)
        return queries + stages + _BARRIER_BYTES if self.wgmma else max(queries, stages)


def tiling(rows: int, sequences: int, dk: int, dv: int, gpu: Gpu) -> Tiling:
    """A step takes as many keys as the registers hold beside the outputs."""
    fills_gpu = sequences * ceil_div(rows, SHORT_ROWS) > gpu.processors
    tile_rows = TALL_ROWS if fills_gpu else SHORT_ROWS
    if not gpu.hopper:
        return Tiling(tile_rows, 64 if dk + dv <= 256 and max(dk, dv) <= 192 else 32, STAGES, False)
    return Tiling(tile_rows, 128 if dk <= 192 and dv <= 128 else 64, STAGES, True)


def max_splits(tiles: int, gpu: Gpu) -> int:
    return max(1, min(gpu.processors // tiles, MAX_SPLITS))
