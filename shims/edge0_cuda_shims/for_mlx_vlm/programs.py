"""Parts of mlx-vlm's models that are compiled as one. The guard follows this module, as it does a model's own code."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

_ATTRIBUTE = "_edge0_decoder"


class Decoder(nn.Module):
    """The layers and the head of a Qwen language model, without what that keeps of the last image."""

    def __call__(self, tokens: mx.array, deltas: mx.array, cache: list[Any]) -> mx.array:
        """An image takes fewer positions than tokens. ``deltas`` has the difference for each sequence."""
        positions = deltas + mx.array(first_kv(self.model, cache).offset).reshape(-1, 1)
        hidden = self.model(tokens, cache=cache, position_ids=positions)
        return self.model.embed_tokens.as_linear(hidden) if self.head is None else self.head(hidden)


def decoder_of(language_model: Any) -> Decoder:
    """Return the decoder that lives in a language model, up to date with it."""
    own, model = vars(language_model), language_model.model
    head = None if language_model.args.tie_word_embeddings else language_model.lm_head
    decoder: Decoder = own[_ATTRIBUTE] if _ATTRIBUTE in own else own.setdefault(_ATTRIBUTE, Decoder())
    if decoder.get("model") is not model or decoder.head is not head:
        decoder.model, decoder.head = model, head
    return decoder


def first_kv(model: Any, cache: list[Any]) -> Any:
    return cache[getattr(model, "fa_idx", 0)]


def tower_blocks(tower: Any, patches: mx.array, angles: mx.array) -> list[mx.array]:
    """Return one frame's states after each layer that the language model reads, and then after the last."""
    kept, undivided = [], mx.zeros(2, mx.int32)
    for number, block in enumerate(tower.blocks):
        patches = block(patches, cu_seqlens=undivided, rotary_pos_emb=angles)
        if number in tower.deepstack_visual_indexes:
            kept.append(patches)
    return [*kept, patches]
