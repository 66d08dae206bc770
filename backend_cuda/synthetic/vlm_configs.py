"""The sizes of published models as mlx-vlm's configurations, and what their processors need."""

from dataclasses import dataclass, field, replace
from typing import Any

from backend_cuda.synthetic.configs import CONFIGS


@dataclass(frozen=True)
class Published:
    config: dict[str, Any]
    image: str = ""
    """What stands for an image in a prompt. A model with no tower has none."""
    tokens: dict[str, str] = field(default_factory=dict)
    """The special tokens, by the tokenizer's attribute. The configuration has each one's id as ``ATTRIBUTE_id``."""
    documents: dict[str, Any] = field(default_factory=dict)
    """The processor's JSON files, by name."""


def _qwen(model_type: str, text: dict[str, Any], vision: dict[str, Any]) -> Published:
    text = {"rms_norm_eps": 1e-6, "max_position_embeddings": 262144} | text
    vision = vision | {"model_type": model_type, "patch_size": 16, "out_hidden_size": text["hidden_size"]}
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    return Published(
        {"model_type": model_type, "text_config": text, "vision_config": vision},
        "<|vision_start|><|image_pad|><|vision_end|>",
        tokens,
        {"preprocessor_config.json": {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}},
    )


_QWEN_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_GEMMA_ROPE = {
    "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
    "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
}

PUBLISHED = {
    "qwen3-vl-2b": _qwen(
        "qwen3_vl",
        {"model_type": "qwen3_vl_text", "hidden_size": 2048, "num_hidden_layers": 28, "intermediate_size": 6144}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
        | {"tie_word_embeddings": True, "rope_theta": 5e6}
        | {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}},
        _QWEN_TOWER | {"deepstack_visual_indexes": [5, 11, 17]},
    ),
    "qwen3.5-4b": _qwen(
        "qwen3_5",
        {"model_type": "qwen3_5_text", "hidden_size": 2560, "num_hidden_layers": 32, "intermediate_size": 9216}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320}
        | {"tie_word_embeddings": True, **_DELTA},
        _QWEN_TOWER,
    ),
    "qwen3.5-35b-a3b": _qwen(
        "qwen3_5_moe",
        CONFIGS["qwen3.5-35b-a3b"] | _DELTA,
        {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
    ),
    # The defaults of mlx-vlm's and mlx-lm's configurations are E2B's sizes.
    "gemma4-e2b": Published(
        {
            "model_type": "gemma4",
            "text_config": {"model_type": "gemma4_text", "vocab_size": 262144, "rope_parameters": _GEMMA_ROPE},
            "vision_config": {"use_clipped_linears": True},
            "audio_config": None,
        },
        "<|image|>",
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "video_token": "<|video|>"},
    ),
    "smolvlm-256m": Published(
        {
            "model_type": "smolvlm",
            "text_config": CONFIGS["smollm2-135m"] | {"tie_word_embeddings": False},
            "vision_config": {"hidden_size": 768, "patch_size": 16, "image_size": 512},
            "scale_factor": 4,
        },
        "<image>",
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        | {"global_image_token": "<global-img>"},
        {
            "processor_config.json": {"image_seq_len": 64},
            "preprocessor_config.json": {"image_processor_type": "SmolVLMImageProcessor", "do_image_splitting": False}
            | {"size": {"longest_edge": 512}, "max_image_size": {"longest_edge": 512}},
        },
    ),
    "smollm2-135m": Published(CONFIGS["smollm2-135m"]),
}

_TINY_TEXT = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 512}
_TINY_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_TEXT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TINY_TEXT |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 64}
_TINY_TEXT |= {"sliding_window_pattern": 2, "num_kv_shared_layers": 2}
_TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_TINY_EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_TINY_TOWER = {"hidden_size": 64, "out_hidden_size": 128, "intermediate_size": 64, "depth": 1, "num_hidden_layers": 1}
_TINY_TOWER |= {"num_heads": 1, "num_attention_heads": 1, "num_key_value_heads": 1}


def tiny(model: Published) -> Published:
    """Return the same architecture, narrow and shallow enough for a CPU."""
    if "text_config" not in model.config:
        return replace(model, config=model.config | _TINY_TEXT)
    text, vision = model.config["text_config"] | _TINY_TEXT, model.config["vision_config"] | _TINY_TOWER
    if "num_experts" in text:
        text |= _TINY_EXPERTS
    if "deepstack_visual_indexes" in vision:
        vision["deepstack_visual_indexes"] = [0]
    return replace(model, config=model.config | {"text_config": text, "vision_config": vision})
