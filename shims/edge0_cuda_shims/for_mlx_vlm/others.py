"""Models that need one small change to be compiled."""

from collections.abc import Callable
from functools import wraps
from inspect import signature, unwrap
from typing import Any

from edge0_cuda_shims.for_mlx_vlm.common import in_model, is_being_compiled, may_compile

Function = Callable[..., Any]


def _max_absorbed_queries(original: Function) -> Function:
    """Latent attention picks the cheaper of two ways. A program serves every cache, so it picks as for a long one."""
    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def max_absorbed_queries(kv_lora_rank: int, qk_nope_head_dim: int, v_head_dim: int, cache_len: Any = None) -> Any:
        return original(kv_lora_rank, qk_nope_head_dim, v_head_dim, None if is_recording() else cache_len)

    return max_absorbed_queries


def _cache_position_offset(original: Function) -> Function:
    from backend_cuda.compiler.frontend.integers import TracedInt

    @wraps(original)
    def cache_position_offset(cache: Any) -> Any:
        return cache.offset if cache is not None and type(cache.offset) is TracedInt else original(cache)

    return cache_position_offset


def _never_whole(hooked: Function) -> Function:
    """A module that keeps the last image's positions would be traced again for each image. Its inner model is not."""
    original = unwrap(hooked)

    @wraps(hooked)
    def __call__(*args: Any, **kwargs: Any) -> Any:
        return (original if may_compile() else hooked)(*args, **kwargs)

    return __call__


def _without_extras(hooked: Function) -> Function:
    """A prompt comes with all the processor's arrays. These models read none, and hold their layers themselves."""
    named = signature(hooked).parameters

    @wraps(hooked)
    def __call__(*args: Any, **kwargs: Any) -> Any:
        return hooked(*args, **{name: value for name, value in kwargs.items() if name in named})

    return __call__


def _hunyuan_angles(original: Function) -> Function:
    """HunyuanOCR stores a longer table at each step, of which a step reads only the rows of its own tokens."""
    import mlx.core as mx

    from backend_cuda.compiler.frontend.integers import TracedInt

    @wraps(original)
    def __call__(self: Any, x: Any, seq_len: Any) -> Any:
        if not is_being_compiled():
            return original(self, x, seq_len)
        first = seq_len - x.shape[2] if type(seq_len) is TracedInt else 0
        angles = mx.tile(mx.arange(first, seq_len).astype(mx.float32)[:, None] * self._inv_freq, (1, 2))
        return mx.cos(angles).astype(x.dtype), mx.sin(angles).astype(x.dtype)

    return __call__


def _nanbeige(hooked: Function) -> Function:
    """Its caches come in a subclass of ``list``, which holds more than they only once a prompt has been padded."""

    @wraps(hooked)
    def __call__(self: Any, inputs: Any, cache: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_plain = getattr(cache, "key_validity", False) is None and kwargs.get("padding_mask") is None
        return hooked(self, inputs, list(cache) if is_plain and len(args) < 4 else cache, *args, **kwargs)

    return __call__


PATCHES = [
    in_model("mla", "max_absorbed_queries", _max_absorbed_queries),
    # Its other callers go on to read what the model kept of the last image, which must not be part of a program.
    *(
        in_model(f"{name}.language", "cache_position_offset", _cache_position_offset)
        for name in ("hunyuan_vl", "mllama", "moondream3")
    ),
    *(
        in_model(f"{name}.language", "LanguageModel.__call__", _without_extras)
        for name in ("idefics2", "idefics3", "jina_vlm")
    ),
    in_model("hunyuan_vl.language", "LanguageModel.__call__", _never_whole),
    in_model("hunyuan_vl.language", "HunyuanRotaryEmbedding.__call__", _hunyuan_angles),
    in_model("nanbeige.language", "NanbeigeModel.__call__", _nanbeige),
]
