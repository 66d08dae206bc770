"""Size an attention phase: a block takes one query's heads that share keys, one split of those, and some values."""

from dataclasses import dataclass
from math import gcd, prod

import mlx.core as mx

from backend_cuda.compiler.codegen.body import WARPS
from backend_cuda.compiler.ir.analysis import unbroadcast
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning

# What tensor_attention.cuh is written for.
_MMA_HEADS, _MMA_KEYS = 8, 16
_KEY_WIDTH_MULTIPLE, _VALUE_WIDTH_MULTIPLE = 32, 64

_MAX_RUN = 8  # Half-precision values in the widest load.


@dataclass(frozen=True)
class AttentionPlan:
    on_tensor_cores: bool
    heads: int
    """The query heads that a block takes."""
    dv: int
    """The values of each that it makes."""
    stride: int
    """The keys that its warps take at each turn."""
    grid: tuple[int, ...]
    """Sequences, key heads, blocks for a key head's queries, blocks for a head's values, and tokens."""
    kv_splits: int
    """Blocks for each place in the grid. A short context leaves most of them idle."""
    lanes: int
    """Without tensor cores, this many share a key."""
    run: int
    """And each loads this many of its values at once."""


def mask_of(root: Node) -> Node | None:
    return root.inputs[4] if root.attrs["masked"] else None


def is_boolean(mask: Node | None) -> bool:
    return mask is not None and mask.dtype == mx.bool_


def cache_behind(x: Node) -> Node | None:
    """Return the write of the cache whose rows ``x`` is: all of them, or some that are picked whole."""
    if x.op == Op.TAKE_ALONG and x.attrs["axis"] == 2:
        x, indices = x.inputs
        if indices.op != Op.BROADCAST or indices.inputs[0].shape[-1:] != (1,):
            return None
    return x if x.op == Op.CACHE_WRITE else None


def plan_attention(root: Node, is_stored: bool, gpu: Gpu) -> AttentionPlan:
    """``is_stored`` says whether another phase has stored the keys or the values."""
    q, k, v, *_ = root.inputs
    (batch, query_heads, tokens, dk), key_heads, all_values = q.shape, k.shape[1], v.shape[3]
    on_tensor_cores = not is_stored and _suits_tensor_cores(root, gpu)
    if on_tensor_cores:
        max_heads, dv, stride = _MMA_HEADS, gcd(all_values, tuning.MAX_TENSOR_CORE_VALUES), _MMA_KEYS * WARPS
        lanes = run = 0
    else:
        dv, run, widest = all_values, gcd(dk, all_values, _MAX_RUN), max(dk, all_values)
        lanes = min(1 << (widest // run - 1).bit_length(), 32)
        runs = ceil_div(widest, run * lanes)
        max_heads = min(tuning.LANE_SUMS // (run * runs), tuning.MAX_LANE_HEADS)
        if not max_heads:
            raise Unsupported(f"attention over heads wider than {32 * tuning.LANE_SUMS:,}")
        keys_for_each_lane = max(tuning.LANE_LOADS // runs, 1)
        stride = WARPS * keys_for_each_lane * 32 // lanes
    repeats = query_heads // key_heads
    heads = max(count for count in range(1, max_heads + 1) if repeats % count == 0)
    grid = batch, key_heads, repeats // heads, all_values // dv, tokens
    filling_the_gpu = tuning.RESIDENT_BLOCKS * gpu.processors // prod(grid)
    kv_splits = max(min(filling_the_gpu, tuning.MAX_KV_SPLITS), 1)
    return AttentionPlan(on_tensor_cores, heads, dv, stride, grid, kv_splits, lanes, run)


def _suits_tensor_cores(root: Node, gpu: Gpu) -> bool:
    (q, k, v, *_), mask = root.inputs, mask_of(root)
    if mask and is_boolean(mask):
        source = unbroadcast(mask)
        differs_between_heads = len(source.shape) >= 3 and source.shape[-3] != 1
        if differs_between_heads or v.op != Op.CACHE_WRITE:  # The newest row stands in for the hidden ones.
            return False
    has_whole_tiles = k.shape[3] % _KEY_WIDTH_MULTIPLE == 0 and v.shape[3] % _VALUE_WIDTH_MULTIPLE == 0
    return has_whole_tiles and not hi_lo_parts(q.dtype, gpu) and all(map(cache_behind, (k, v)))
