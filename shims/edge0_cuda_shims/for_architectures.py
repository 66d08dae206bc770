"""The methods that would keep some architectures from being compiled, in mlx-lm and in mlx-vlm's copies of them."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from backend_cuda.runtime.versions import numbers
from edge0_cuda_shims.for_mlx_lm import in_copies
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _trimming_by_tokens(original: Function) -> Function:
    """mlx-lm 0.31 takes a chunked cache's spare rows for tokens, and so drops tokens that are still in the chunk."""
    from mlx_lm._version import __version__

    @wraps(original)
    def maybe_trim_front(self: Any) -> None:
        if (rows := self.offset - self.start_position) > self.chunk_size:
            self.keys, self.values = self.keys[..., :rows, :], self.values[..., :rows, :]
            original(self)

    return maybe_trim_front if numbers(__version__) < (0, 32) else original


def _keeping_weight(layer: str, original: Function) -> Function:
    """Gemma 3n stores a weight again at each call, widened and clipped. Doing that twice gives the same as once."""

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight = self[layer].weight
        try:
            return original(self, *args, **kwargs)
        finally:
            self[layer].weight = weight

    return method


def _copies_of(name: str) -> list[str]:
    return [f"mlx_lm.models.{name}", f"mlx_vlm.models.{name}.language"]


PATCHES = [
    Patch("mlx_lm.models.cache", "ChunkedKVCache.maybe_trim_front", _trimming_by_tokens),
    *in_copies(_copies_of("gemma3n"), "Gemma3nAltUp.predict", partial(_keeping_weight, "prediction_coefs")),
    *in_copies(_copies_of("gemma3n"), "Gemma3nAltUp.correct", partial(_keeping_weight, "correction_coefs")),
]
