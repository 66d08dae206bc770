"""Qwen3.5 keeps notes on its caches and its modules, and reads its paddings in Python. A trace needs none of that."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.for_mlx_vlm.common import in_model, is_being_compiled, is_padded, may_compile

Function = Callable[..., Any]


def _when_compiled(plain: Function) -> Function:
    """Return a ``Patch.make``. The real call must leave no notes either, since a program is for caches of one form."""

    def make(original: Function) -> Function:
        @wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (plain if is_being_compiled() else original)(*args, **kwargs)

        return either

    return make


def _nothing(*_: Any) -> None:
    pass


def _recurrent_mask(hidden: Any, cache: Any) -> Any:
    from mlx_vlm.models.base import create_ssm_mask

    return create_ssm_mask(hidden, cache)


def _convolution(layer: Any, inputs: Any) -> Any:
    """The original keeps a float32 copy of the weights on the layer, from its first step on."""
    return layer.conv1d(inputs)


def _attention_mask(hidden: Any, cache: Any) -> Any:
    from mlx_vlm.models.base import create_attention_mask

    return create_attention_mask(hidden, cache)


def _is_single_row_batch_cache(original: Function) -> Function:
    """The model would copy such a cache into a plain one and back. That gains nothing unless it is padded."""
    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def _is_single_row_batch_cache(cache_entry: Any) -> bool:
        if is_recording() or (is_being_compiled() and not is_padded(cache_entry)):
            return False
        return bool(original(cache_entry))

    return _is_single_row_batch_cache


def _prepare_projected_qkv(original: Function) -> Function:
    """The original counts the cache's rows only to cut the mask, which in a trace is of the right length."""
    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def _prepare_projected_qkv(
        self: Any, q: Any, keys: Any, values: Any, cache: Any, position_ids: Any, position_embeddings: Any, mask: Any
    ) -> Any:
        if not is_recording() or cache is None or position_ids is None:
            return original(self, q, keys, values, cache, position_ids, position_embeddings, mask)
        queries, keys, values, gate, _ = original(self, q, keys, values, None, position_ids, position_embeddings, None)
        return queries, *cache.update_and_fetch(keys, values), gate, mask

    return _prepare_projected_qkv


def _fused_greedy_decode(original: Function) -> Function:
    """``None`` sends the server to the plain step, whose program includes the head."""

    @wraps(original)
    def fused_greedy_decode(*args: Any, **kwargs: Any) -> Any:
        return None if may_compile() else original(*args, **kwargs)

    return fused_greedy_decode


PATCHES = [
    in_model("qwen3_5.language", attribute, make)
    for attribute, make in {
        "_create_qwen3_5_attention_mask": _when_compiled(_attention_mask),
        "_create_qwen3_5_ssm_mask": _when_compiled(_recurrent_mask),
        "_set_qwen3_5_decode_left_padding": _when_compiled(_nothing),
        "_qwen3_5_advance_lengths_info": _when_compiled(_nothing),
        "_is_single_row_batch_cache": _is_single_row_batch_cache,
        "Qwen3_5Attention._prepare_projected_qkv": _prepare_projected_qkv,
        "Qwen3_5GatedDeltaNet._causal_conv1d_decode": _when_compiled(_convolution),
        "LanguageModel.fused_greedy_decode": _fused_greedy_decode,
    }.items()
]
