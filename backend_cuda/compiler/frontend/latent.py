"""Latent attention over a few tokens, as in speculative decoding.

For more than one token, models expand the whole latent cache into keys and values. In a step it is far cheaper to apply
the two matrices to the queries and to the result instead, as the models themselves do for one token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.runtime.tracing import record_of


class _Expansion(NamedTuple):
    result: mx.array
    """Held so that no other array takes its record."""
    latent: mx.array
    packed: tuple[Any, ...]
    transpose: bool
    format: tuple[Any, ...]

    def apply(self, x: mx.array, transpose: bool) -> mx.array:
        return mx.quantized_matmul(x, *self.packed, transpose, *self.format)


class Expansions:
    """The quantized products along a cache's length in one trace. Any other use than attention's is declined."""

    def __init__(self) -> None:
        self._by_record: dict[int, _Expansion] = {}

    def note(self, result: mx.array, arguments: tuple[Any, ...]) -> mx.array:
        """Take what stands for ``mx.quantized_matmul(*arguments)``, and return it."""
        latent, w, scales, biases, transpose, *format = arguments
        if latent.ndim == 4 and latent.shape[1] == 1 and w.ndim == 3:  # One latent, and a matrix for each head.
            expansion = _Expansion(result.__copy__(), latent.__copy__(), (w, scales, biases), transpose, (*format,))
            self._by_record[record_of(result)] = expansion
        return result

    def absorbed(self, attend: Callable[..., mx.array], q: mx.array, k: mx.array, v: mx.array) -> mx.array | None:
        """Return ``attend(q, k, v)`` computed on the latents, if the keys and the values are both expansions."""
        keys, values = self._by_record.get(record_of(k)), self._by_record.get(record_of(v))
        if not (keys and values and q.shape[1] == k.shape[1] == v.shape[1]):
            return None
        mixed = attend(keys.apply(q, not keys.transpose), keys.latent, values.latent)
        return values.apply(mixed, values.transpose)
