"""The launches of ``kernels/attention/``, for compiled prompts and for single calls alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from backend_cuda.ops.formats import cast
from backend_cuda.ops.plan import hi_lo_parts
from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import attention as tuning

FIXED = -1
"""As a slot: the count is not run-time data, but is its maximum."""
_NO_WINDOW = 2**30


class Place(NamedTuple):
    """A token's heads start at ``column`` of its row, and rows are ``pitch`` elements apart."""

    pitch: int
    column: int = 0


MaskShape = tuple[bool, ...]
"""Whether a mask has an axis of sequences, of heads and of queries before that of the keys."""
KEY_MASK = (True, False, False)


@dataclass(frozen=True)
class AttentionLaunch:
    """Attention for up to ``max_tokens`` queries in each of up to ``max_sequences``, and ``max_rows`` in all.

    ``integers[length_slot]`` counts one sequence's queries, and ``integers[0]`` those of all. With ``places`` for q, k
    and v, all are stored by token, and a sequence has ``integers[key_slot]`` keys, or else ``max_keys``. Without, k and
    v are KV buffers, and the queries' own rows start at ``integers[key_slot]``, or else end the buffers.
    """

    dtype: mx.Dtype
    heads: int
    key_heads: int
    dk: int
    dv: int
    scale: float
    window: int | None
    sinks: bool
    length_slot: int
    key_slot: int
    max_rows: int
    max_tokens: int
    gpu: Gpu
    max_sequences: int = 1
    causal: bool = True
    mask_dtype: mx.Dtype | None = None
    mask_shape: MaskShape = KEY_MASK
    places: tuple[Place, ...] = ()
    max_keys: int = 0

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """Attention itself, and then the merge of its splits if the keys may be split."""
        tiling, (q, k, v) = self._tiling, self._places
        both = {"H": self.dtype, "DV": self.dv, "CAUSAL": self.causal, "BY_TOKEN": bool(self.places)}
        both |= {"SPLIT_ABOVE": tuning.SPLIT_ABOVE, "MIN_SPLIT": tuning.MIN_SPLIT}
        attend = kernel(
            "attention/attention",
            self.gpu,
            **both,
            DK=self.dk,
            PADDED_DV=tiling.padded(self.dv),
            KEY_HEADS=self.key_heads,
            GROUP=self.heads // self.key_heads,
            Q_PITCH=q.pitch,
            K_PITCH=k.pitch,
            V_PITCH=v.pitch,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            STAGES=tiling.stages,
            HOPPER=str(int(tiling.wgmma)),
            PARTS=str(tiling.parts),
            WINDOWED=self.window is not None,
            SINKS=self.sinks,
            MASKED=self.mask_dtype is not None,
            MASK=self.mask_dtype or self.dtype,
            KEY_MASK=not any(self.mask_shape[1:]),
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
        sinks: mx.array | None = None,
        after: Sequence[mx.array] = (),
        mask: mx.array | None = None,
    ) -> mx.array:
        """Take q as [rows, heads, dk] and any KV buffers as [sequences, key heads, capacity, width]. Return rows.

        The launch follows those that made ``after``, which is up to two arrays that it does not read.
        """
        capacity, tiling = self.max_keys if self.places else k.shape[2], self._tiling
        # The kernel splits by the true length alone. A small buffer only proves that it will not.
        splits = self._max_splits if capacity > tuning.SPLIT_ABOVE else 1
        lengths = [self.length_slot, self.key_slot, self.max_tokens, capacity, self.max_sequences, self._window, splits]
        rows = (self.max_rows, self.heads)
        optional = [mask, cast(sinks, self.dtype), integers, *after, None, None][:5]
        mask_axes = sum(has << bit for bit, has in enumerate(self.mask_shape))
        pieces = self._tiles * splits
        [out] = self.kernels[0](
            [q, k, v, *(integers if each is None else each for each in optional)],
            [(*rows, self.dv) if splits == 1 else (splits, *rows, self.dv + 4)],
            [self.dtype if splits == 1 else mx.float32],
            [*lengths, self.max_rows, *(place.column for place in self._places), mask_axes, float(self.scale)],
            blocks=(min(pieces, self.gpu.processors) if tiling.is_persistent else pieces,),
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
            blocks=(ceil_div(self.heads * self.dv, 4 * tuning.MERGE_THREADS), self.max_rows),
            threads=tuning.MERGE_THREADS,
        )
        return merged

    @property
    def _places(self) -> tuple[Place, ...]:
        return self.places or (Place(self.heads * self.dk), Place(self.dk), Place(self.dv))

    @property
    def _window(self) -> int:
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    @cached_property
    def _tiling(self) -> tuning.Tiling:
        """For each key head, there is a row for each token and each head that shares it."""
        rows, parts = self.max_tokens * (self.heads // self.key_heads), hi_lo_parts(self.dtype, self.gpu)
        sequences = ceil_div(self.max_rows, self.max_tokens)
        return tuning.tiling(rows, sequences * self.key_heads, self.dk, self.dv, parts, self.gpu)

    @cached_property
    def _tiles(self) -> int:
        """The most that any call has. Each sequence may end in part of a tile."""
        group, rows = self.heads // self.key_heads, self._tiling.rows
        if_all_are_longest = self.max_sequences * ceil_div(self.max_tokens * group, rows)
        return self.key_heads * min(if_all_are_longest, self.max_rows * group // rows + self.max_sequences)

    @cached_property
    def _max_splits(self) -> int:
        """Even the first query must see many keys."""
        is_own_prefix = self.causal and self.key_slot == self.length_slot != FIXED
        is_short = bool(self.places) and self.max_keys <= tuning.SPLIT_ABOVE
        if self.mask_dtype or is_own_prefix or is_short or self._window <= tuning.SPLIT_ABOVE:
            return 1
        return tuning.max_splits(self._tiles, self._tiling, self.gpu)
