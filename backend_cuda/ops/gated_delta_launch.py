"""The forward launch of ``kernels/delta/``, for compiled prompts and for single calls alike."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from backend_cuda.runtime.launch import Kernel, ceil_div, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import delta as tuning

_CHUNK = 16
_SEQUENTIAL_ROWS, _SEQUENTIAL_THREADS = 16, 128
_CHUNKED_ROWS, _CONSUMER_THREADS = 32, 128
"""The rows of a state that one block of each kernel takes, and the threads that hold them."""


def result_dtypes(q: mx.Dtype, state: mx.Dtype) -> tuple[mx.Dtype, mx.Dtype]:
    """Return the types of the outputs and of the new state."""
    return q, state if state == q else mx.float32


@dataclass(frozen=True)
class DeltaLaunch:
    """The rule over up to ``max_tokens`` tokens of each sequence. See ``DeltaScan``."""

    dtypes: tuple[mx.Dtype, ...]
    key_heads: int
    heads: int
    dk: int
    dv: int
    per_channel: bool
    max_tokens: int
    gpu: Gpu
    masked: bool = False
    may_chunk: bool = True

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        if self._is_chunked:
            return (self.kernel("chunked_delta", SLOTS=self._slots, CHUNK=_CHUNK, WGMMA=self.gpu.hopper),)
        return (self.kernel("gated_delta"),)

    def kernel(self, name: str, **parameters: int) -> Kernel:
        """Return one of ``kernels/delta/``, for these types and sizes."""
        return kernel(
            f"delta/{name}",
            self.gpu,
            **dict(zip(("Q", "K", "V", "G", "BETA", "STATE"), self.dtypes, strict=True)),
            NEW_STATE=self._result_dtypes[1],
            DK=self.dk,
            PER_CHANNEL=self.per_channel,
            MASKED=self.masked,
            **parameters,
        )

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array,
        state: mx.array,
        integers: mx.array | None,
        mask: mx.array | None = None,
    ) -> list[mx.array]:
        """With ``integers`` there is one sequence of ``integers[0]`` tokens. Without, each has ``max_tokens``."""
        rows, threads, shared = _SEQUENTIAL_ROWS, _SEQUENTIAL_THREADS, 0
        if self._is_chunked:
            rows, threads, shared = _CHUNKED_ROWS, _CONSUMER_THREADS + 32 * self._slots, self._slots * self._chunk_bytes
        return self.kernels[0](
            [q, k, v, g, beta, state, *(beta if each is None else each for each in (mask, integers))],
            [(state.shape[0], self.max_tokens, self.heads, self.dv), state.shape],
            self._result_dtypes,
            [self.max_tokens if integers is None else 0, self.key_heads, self.heads, self.dv],
            blocks=(ceil_div(self.dv, rows), self.heads, state.shape[0]),
            threads=threads,
            shared=shared,
        )

    @property
    def _result_dtypes(self) -> tuple[mx.Dtype, mx.Dtype]:
        return result_dtypes(self.dtypes[0], self.dtypes[5])

    @property
    def _chunk_bytes(self) -> int:
        """The size of ``Chunk`` in ``chunk.cuh``: rows of bf16 vectors, and 4 KB for the rest."""
        return (6 if self.per_channel else 2) * _CHUNK * 2 * self.dk + 4096

    @property
    def _slots(self) -> int:
        return tuning.slots(self._chunk_bytes, self.gpu)

    @cached_property
    def _is_chunked(self) -> bool:
        """The chunked kernel keeps 16 bits of each operand, which is too few for a model in float32."""
        q, k, v = self.dtypes[:3]
        typed = v != mx.float32 and (self.per_channel or q == k == mx.bfloat16)
        shaped = self.dk in (64, 128) and self.dv % _CHUNKED_ROWS == 0 and not self.masked
        pays = self.max_tokens >= tuning.MIN_CHUNKED_TOKENS and self._slots >= tuning.MIN_SLOTS
        return self.may_chunk and self.gpu.arch >= 80 and typed and shaped and pays
