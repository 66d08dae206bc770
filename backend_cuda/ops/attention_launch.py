"""The launches of ``kernels/attention/``, for compiled prompts and for single calls alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import mlx.core as mx

from backend_cuda.ops.formats import cast
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import attention as tuning

FULL_BUFFERS = -1
"""As a ``position_slot``: there are ``max_tokens`` queries, and every row of the keys is in use."""
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class AttentionLaunch:
    """Attention for up to ``max_tokens`` queries in each of ``batch`` sequences. See ``CausalAttention``."""

    dtype: mx.Dtype
    heads: int
    key_heads: int
    dk: int
    dv: int
    scale: float
    window: int | None
    sinks: bool
    position_slot: int
    max_tokens: int
    gpu: Gpu
    batch: int = 1
    causal: bool = True
    mask_dtype: mx.Dtype | None = None

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """Attention itself, and then the merge of its splits if the keys may be split."""
        tiling = self._tiling
        both = {"H": self.dtype, "DV": self.dv, "SPLIT_ABOVE": tuning.SPLIT_ABOVE, "MIN_SPLIT": tuning.MIN_SPLIT}
        attend = kernel(
            "attention/attention",
            self.gpu,
            **both,
            DK=self.dk,
            KEY_HEADS=self.key_heads,
            GROUP=self.heads // self.key_heads,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            STAGES=tiling.stages,
            HOPPER=str(int(tiling.wgmma)),
            CAUSAL=self.causal,
            WINDOWED=self.window is not None,
            SINKS=self.sinks,
            MASKED=self.mask_dtype is not None,
            MASK=self.mask_dtype or self.dtype,
        )
        if self._max_splits == 1:
            return (attend,)
        sizes = {"MAX_SPLITS": tuning.MAX_SPLITS, "THREADS": tuning.MERGE_THREADS}
        return attend, kernel("attention/merge_splits", self.gpu, **both, **sizes)

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        integers: mx.array,
        sinks: mx.array | None,
        after: Sequence[mx.array] = (),
        mask: mx.array | None = None,
    ) -> mx.array:
        """Take q laid out as [batch, tokens, heads, dk], and k and v as [batch, key heads, capacity, width].

        The launch follows those that made ``after``, which is up to two arrays that it does not read.
        """
        capacity, tiling = k.shape[2], self._tiling
        # The kernel splits by the true length alone. A small buffer only proves that it will not.
        splits = self._max_splits if capacity > tuning.SPLIT_ABOVE else 1
        lengths = [self.position_slot, self.max_tokens, capacity, self._window, splits]
        rows = (self.batch, self.max_tokens, self.heads)
        optional = [mask, cast(sinks, self.dtype), integers, *after, None, None][:5]
        pieces = self._tiles * splits
        [out] = self.kernels[0](
            [q, k, v, *(integers if each is None else each for each in optional)],
            [(*rows, self.dv) if splits == 1 else (splits, *rows, self.dv + 4)],
            [self.dtype if splits == 1 else mx.float32],
            [*lengths, self.batch, *_mask_strides(mask), float(self.scale)],
            blocks=(min(pieces, self.gpu.processors) if tiling.wgmma else pieces,),
            threads=tiling.threads,
            shared=tiling.shared_bytes(self.dk, self.dv),
        )
        if splits == 1:
            return out
        [merged] = self.kernels[1](
            [out, integers],
            [(*rows, self.dv)],
            [self.dtype],
            [*lengths, self.heads],
            blocks=(ceil_div(self.heads * self.dv, 4 * tuning.MERGE_THREADS), self.batch * self.max_tokens),
            threads=tuning.MERGE_THREADS,
        )
        return merged

    @property
    def _window(self) -> int:
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    @property
    def _rows(self) -> int:
        """For each key head, a row for each token and each head that shares it."""
        return self.max_tokens * (self.heads // self.key_heads)

    @cached_property
    def _tiling(self) -> tuning.Tiling:
        return tuning.tiling(self._rows, self.batch * self.key_heads, self.dk, self.dv, self.gpu)

    @cached_property
    def _tiles(self) -> int:
        return self.batch * self.key_heads * ceil_div(self._rows, self._tiling.rows)

    @cached_property
    def _max_splits(self) -> int:
        may_split = self.causal and self._window > tuning.SPLIT_ABOVE
        return tuning.max_splits(self._tiles, self.gpu) if may_split else 1


def _mask_strides(mask: mx.array | None) -> list[int]:
    """Return the strides of the sequence, the head and the query, or 0 where the mask is broadcast."""
    shape = (1, 1, 1, 1, *(() if mask is None else mask.shape))[-4:]
    return [prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(3)]
