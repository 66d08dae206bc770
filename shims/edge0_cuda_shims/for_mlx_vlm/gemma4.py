"""Gemma 4 gets the whole prompt's inputs with each chunk, and reads values in Python to make its masks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.for_mlx_vlm.common import in_model, may_compile

Function = Callable[..., Any]

_TYPES = ("mm_token_type_ids", "token_type_ids")
_IMAGE, _VIDEO = 1, 2


def _is_fresh(cache: Any) -> bool:
    return type(cache).__name__ in ("KVCache", "RotatingKVCache") and cache.offset == 0


class _Fresh:
    """An empty cache, whose keys will be the call's own. A mask among those has a size that a program can know."""

    def __init__(self, cache: Any) -> None:
        self._cache, self.offset = cache, cache.offset

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        self._cache.update_and_fetch(keys, values)
        return keys, values


def _language_model(hooked: Function) -> Function:
    """Pass on only what bears on this chunk. Where an image's tokens see each other, pass masks for their types."""

    @wraps(hooked)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        embeddings, cache = kwargs.get("inputs_embeds"), kwargs.get("cache")
        if embeddings is None or not cache or not may_compile():
            return hooked(self, *args, **kwargs)
        tokens, types = (
            embeddings.shape[1],
            next((kwargs[name] for name in _TYPES if kwargs.get(name) is not None), None),
        )
        looks_ahead = tokens > 1 and getattr(self.config, "use_bidirectional_attention", None) == "vision"
        if types is None or not (looks_ahead and {_IMAGE, _VIDEO} & {*types.flatten().tolist()}):
            kwargs = {name: value for name, value in kwargs.items() if name not in _TYPES}
        elif types.shape == (1, tokens) and kwargs.get("mask") is None and all(map(_is_fresh, cache)):
            kwargs = {name: value for name, value in kwargs.items() if name not in _TYPES}
            masks = self.model._make_masks(embeddings, cache, types)
            kwargs[_TYPES[0]] = {layer.layer_type: mask for layer, mask in zip(self.layers, masks, strict=False)}
        whole = kwargs.get("per_layer_inputs")
        if whole is not None and whole.shape[1] > tokens and type(offset := getattr(cache[0], "offset", None)) is int:
            start = min(offset, whole.shape[1] - tokens)
            whole = whole[:, start : start + tokens]
        if whole is not None and whole.shape[1] == tokens:  # With four axes, it would pass for a context.
            kwargs["per_layer_inputs"] = whole.flatten(2)
        return hooked(self, *args, **kwargs)

    return __call__


def _project_per_layer_inputs(original: Function) -> Function:
    @wraps(original)
    def project_per_layer_inputs(self: Any, inputs_embeds: Any, per_layer_inputs: Any = None) -> Any:
        if per_layer_inputs is not None and per_layer_inputs.ndim == 3:
            sizes = self.config.num_hidden_layers, self.hidden_size_per_layer_input
            per_layer_inputs = per_layer_inputs.reshape(*per_layer_inputs.shape[:2], *sizes)
        return original(self, inputs_embeds, per_layer_inputs)

    return project_per_layer_inputs


def _make_masks(original: Function) -> Function:
    from mlx_vlm.models.base import create_attention_mask

    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def _make_masks(self: Any, h: Any, cache: Any, mm_token_type_ids: Any = None) -> list[Any]:
        if type(mm_token_type_ids) is dict:
            cache[:] = [each and _Fresh(each) for each in cache]  # The list is the model's own copy.
            return [mm_token_type_ids[layer.layer_type] for layer in self.layers]
        if mm_token_type_ids is not None or not is_recording():
            return original(self, h, cache, mm_token_type_ids)
        masks: dict[str, Any] = {}
        for layer, own in zip(self.layers, cache, strict=True):
            if layer.layer_type not in masks:
                window = self.window_size if layer.layer_type == "sliding_attention" else None
                masks[layer.layer_type] = create_attention_mask(h, own, window_size=window)
        return [masks[layer.layer_type] for layer in self.layers]

    return _make_masks


PATCHES = [
    in_model("gemma4.language", "LanguageModel.__call__", _language_model),
    in_model("gemma4.language", "Gemma4TextModel.project_per_layer_inputs", _project_per_layer_inputs),
    in_model("gemma4.language", "Gemma4TextModel._make_masks", _make_masks),
]
