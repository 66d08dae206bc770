"""Choose Whisper's tokens on the GPU, in mlx-whisper and in mlx-audio's copy of it."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]
_MODULES = ("mlx_whisper.decoding", "mlx_audio.stt.models.whisper.decoding")


def _timestamp_rules(original: Function) -> Function:
    from backend_cuda.ops import whisper

    @wraps(original)
    def apply(self: Any, logits: Any, tokens: Any) -> Any:
        gpu = whisper.target(logits, tokens)
        if gpu and self.sample_begin <= tokens.shape[1] < self.tokenizer.timestamp_begin < logits.shape[1]:
            return whisper.apply_timestamp_rules(self, logits, tokens, gpu)
        return original(self, logits, tokens)

    return apply


def _update(original: Function) -> Function:
    from backend_cuda.ops import whisper

    module = sys.modules[original.__module__]

    @wraps(original)
    def update(self: Any, tokens: Any, logits: Any, sum_logprobs: Any) -> Any:
        if gpu := whisper.target(logits, tokens):
            return whisper.update(self, tokens, logits, sum_logprobs, module.categorical, gpu)
        return original(self, tokens, logits, sum_logprobs)

    return update


def _if_unchanged(digest: str, make: Callable[[Function], Function], original: Function) -> Function:
    """The kernels repeat a method's logic, so a release that changes the method keeps its own."""
    with suppress(OSError):
        source = "".join(inspect.getsource(original).split())
        if hashlib.sha256(source.encode()).hexdigest().startswith(digest):
            return make(original)
    return original


_METHODS = {
    "ApplyTimestampRules.apply": partial(_if_unchanged, "597d0b851b7d9f18", _timestamp_rules),
    "GreedyDecoder.update": partial(_if_unchanged, "3c2488708850daa3", _update),
}
"""The digests are those of mlx-whisper 0.4.3 and mlx-audio 0.6.5."""

PATCHES = [Patch(module, name, make, optional=True) for module in _MODULES for name, make in _METHODS.items()]
