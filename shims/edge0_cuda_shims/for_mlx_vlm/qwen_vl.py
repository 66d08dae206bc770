"""Qwen's vision models: make their decode step, their prompt and their tower one program each."""

from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any

from edge0_cuda_shims.for_mlx_vlm.common import in_model, is_padded, may_compile

Function = Callable[..., Any]


def _continues(cache: Any, sequences: int) -> bool:
    """Say whether a cache has begun, and its offsets are what mlx-vlm would count its positions from."""
    from backend_cuda.kv.positions import fields_of

    kind, fields = type(cache).__name__, fields_of(cache)
    if kind == "BatchKVCache":
        return fields["_idx"] > 0 and (sequences > 1 or not is_padded(cache))
    return kind in ("KVCache", "QuantizedKVCache", "RotatingKVCache") and fields["offset"] > 0


def _language_model(hooked: Function) -> Function:
    """It keeps the last image's deltas in an attribute, so it is never compiled itself: only its inner model is."""
    import mlx.core as mx
    from mlx_vlm.models.base import LanguageModelOutput

    from edge0_cuda_shims.for_mlx_vlm.programs import decoder_of, first_kv

    original = unwrap(hooked)

    @wraps(hooked)
    def __call__(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not may_compile() or hasattr(self, "_batch_invariant_decode"):
            return hooked(self, inputs, *args, **kwargs)
        given = {name: value for name, value in kwargs.items() if value is not None}
        cache: Any = given.get("cache")
        deltas: Any = given.get("rope_deltas", getattr(self, "_rope_deltas", None))
        is_plain = not args and given.keys() <= {"cache", "rope_deltas", "logits_to_keep"}
        is_step = is_plain and type(cache) is list and deltas is not None and inputs.shape == (deltas.size, 1)
        if not (is_step and _continues(first_kv(self.model, cache), len(inputs))):
            if (positions := given.get("position_ids")) is not None and positions.ndim == 2:
                kwargs["position_ids"] = mx.broadcast_to(positions, (3, *positions.shape))  # As with an image.
            return original(self, inputs, *args, **kwargs)
        if "rope_deltas" in given:
            self._rope_deltas = deltas
        return LanguageModelOutput(logits=decoder_of(self)(inputs, deltas.reshape(-1, 1).astype(mx.int32), cache))

    return __call__


def _on_the_host(original: Function) -> Function:
    """It works out positions from a few integers, and on the GPU would wait for the tower at each that it reads."""
    import mlx.core as mx

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if not may_compile():
            return original(*args, **kwargs)
        with mx.stream(mx.cpu):
            mx.eval(result := original(*args, **kwargs))
        return result

    return method


def _text_model(hooked: Function) -> Function:
    """Spread the tower's features for each early layer over all the tokens, so that the layer only has to add them."""
    import mlx.core as mx
    import numpy as np

    @wraps(hooked)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        embeddings, marks = kwargs.get("inputs_embeds"), kwargs.get("visual_pos_masks")
        if embeddings is None or marks is None or marks.shape != embeddings.shape[:2] or not may_compile():
            return hooked(self, *args, **kwargs)
        marks, features = np.array(marks, bool), kwargs.get("deepstack_visual_embeds")
        if features is None or not marks.any():
            kwargs |= {"visual_pos_masks": None, "deepstack_visual_embeds": None}
        elif all(len(each) == marks.sum() for each in features):
            rows = mx.array(marks.cumsum().reshape(marks.shape) * marks, mx.int32)  # Text reads a row of zeros.
            spread = [mx.pad(each.astype(embeddings.dtype), ((1, 0), (0, 0)))[rows] for each in features]
            kwargs |= {"visual_pos_masks": None, "deepstack_visual_embeds": spread}
        return hooked(self, *args, **kwargs)

    return __call__


def _deepstack_process(original: Function) -> Function:
    @wraps(original)
    def _deepstack_process(self: Any, hidden_states: Any, visual_pos_masks: Any, visual_embeds: Any) -> Any:
        if visual_pos_masks is None:
            return hidden_states + visual_embeds
        return original(self, hidden_states, visual_pos_masks, visual_embeds)

    return _deepstack_process


def _moe_attention(hooked: Function) -> Function:
    """It reads a batch's offsets only to cut the mask. The dense model's, which is otherwise the same, does not."""
    from mlx_vlm.models.qwen3_vl.language import Attention

    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(hooked)
    def __call__(*args: Any, **kwargs: Any) -> Any:
        return (unwrap(Attention.__call__) if is_recording() else hooked)(*args, **kwargs)

    return __call__


def _tower(hooked: Function) -> Function:
    """Patches attend only within their frame, so one program runs on each frame in turn."""
    import mlx.core as mx

    from backend_cuda.engine.modules import call_module
    from edge0_cuda_shims.for_mlx_vlm.programs import tower_blocks

    @wraps(hooked)
    def __call__(self: Any, hidden_states: Any, grid_thw: Any, **kwargs: Any) -> Any:
        if not may_compile():
            return hooked(self, hidden_states, grid_thw, **kwargs)
        patches = self.patch_embed(hidden_states) + self.fast_pos_embed_interpolate(grid_thw)
        angles, frames, start = self.rot_pos_emb(grid_thw), [], 0
        for size in (height * width for count, height, width in grid_thw.tolist() for _ in range(count)):
            rows = slice(start, start + size)
            frames.append(call_module(tower_blocks, self, (patches[rows], angles[rows]), {}))
            start += size
        *kept, last = (mx.concatenate(each) for each in zip(*frames, strict=True))
        layers = self.deepstack_visual_indexes
        mergers = (self.deepstack_merger_list[layers.index(n)] for n in range(len(self.blocks)) if n in layers)
        return self.merger(last), [merger(each) for merger, each in zip(mergers, kept, strict=True)]

    return __call__


_DEEPSTACK = {"qwen3_vl": "Qwen3VLModel", "qwen3_vl_moe": "Qwen3VLMoEModel"}
PATCHES = [
    in_model(f"{name}.language", f"LanguageModel.{method}", make)
    for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_5", *_DEEPSTACK)
    for method, make in (("__call__", _language_model), ("get_rope_index", _on_the_host))
] + [
    in_model(f"{name}.{module}", attribute, make)
    for name, kind in _DEEPSTACK.items()
    for module, attribute, make in (
        ("language", f"{kind}.__call__", _text_model),
        ("language", f"{kind}._deepstack_process", _deepstack_process),
        ("vision", "VisionModel.__call__", _tower),
        ("vision", "VisionModel.rot_pos_emb", _on_the_host),
    )
]
PATCHES.append(in_model("qwen3_vl_moe.language", "Attention.__call__", _moe_attention))
