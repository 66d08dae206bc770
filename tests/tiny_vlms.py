"""A seeded, tiny, 4-bit model of each mlx-vlm architecture that has a language model."""

import dataclasses
import pkgutil
from importlib import import_module
from itertools import count
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx_vlm.models
import numpy as np
import tiny_models
from mlx_vlm.utils import StoppingCriteria, update_module_configs
from tiny_models import LAYERS, VOCABULARY, WINDOW, named, tiny_fields

IMAGE_TOKEN, VISION_START = VOCABULARY, VOCABULARY + 1
"""They lie past the tokens that are drawn, so a model that takes an image has a larger vocabulary."""
PATCH, PATCHES = 4, 6
"""The pixels along a patch's side, and the patches along an image's."""

SIZES = tiny_models.SIZES | named(
    {
        "embedding_size": VOCABULARY,
        "depth encoder_layers decoder_layers": LAYERS,
        "out_hidden_size first_dense_intermediate_size mlp_hidden_size encoder_ffn_dim decoder_ffn_dim": 128,
        "subpatch_hidden_size patch_position_embedding_size moe_latent_size": 64,
        "hybrid_mla_q_lora_rank hybrid_mla_kv_lora_rank": 64,
        "hybrid_mla_qk_nope_head_dim hybrid_mla_v_head_dim hc_lowrank": 64,
        "hybrid_mla_qk_rope_head_dim linear_head_dim indexer_head_dim attention_head_dim": 32,
        "hybrid_mla_num_attention_heads linear_num_heads hc_sinkhorn_iters": 4,
        "o_groups indexer_n_heads": 2,
        "local_attention_window": WINDOW,
    }
)
REQUIRED = tiny_models.REQUIRED | named(
    {
        "patch_size": PATCH,
        "image_size": PATCH * PATCHES,
        "num_channels": 3,
        "mm_hidden_size projector_input_dim projector_output_dim vision_output_dim": 128,
        "initializer_range projector_dropout": 1e-5,
        "pixel_shuffle_ratio": 0.5,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "default",
        "auto_map": {},
    }
)

_MROPE = {"type": "default", "mrope_section": [6, 5, 5]}
_HALF_MROPE = {"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}
_SOFTCAP = {"kind": "sigmoid", "a": 20.0, "b": 5.0, "c": 7.5}
_LFM3 = {"layer_types": ["conv", "sliding_attention", "full_attention"], "num_hidden_layers": 3}
_LM = tiny_models.OVERRIDES
TEXT = _LM | named(
    {
        "d1 lfm2_vl": _LM["lfm2"],
        "lfm3 lfm3_vl": _LFM3,
        "deepseek_v4": {"compress_ratios": [0, 4], "num_hash_layers": 1, "num_key_value_heads": 1},
        "deepseek_v41": {
            "compress_ratios": [0, 2],
            "kv_source_layer_ids": [1],
            "index_source_layer_ids": [1],
            "engram_layer_ids": [],
            "engram_num_embeddings": [],
            "num_key_value_heads": 1,
        },
        "ernie4_5_moe_vl": {"mrope_section": [6, 6, 4], "freq_allocation": 4, "moe_layer_start_index": 1},
        "ernie5_5_moe": {"compress_ratios": [2, -2], "num_key_value_heads": 1},
        "gemma3n": _LM["gemma3n"] | {"layer_types": REQUIRED["layer_types"], "intermediate_size": [128] * LAYERS},
        "gemma4 gemma4_text gemma4_unified": {"num_hidden_layers": 4, "num_kv_shared_layers": 2},
        "glm4v": {"eos_token_id": [0], "rope_scaling": _HALF_MROPE},
        "glm4v_moe": {"rope_theta": 10000.0, "rope_scaling": _HALF_MROPE},
        "glm5_next": {
            "num_key_value_heads": 4,
            "qk_rope_head_dim": 0,
            "qk_head_dim": 64,
            "index_kpool": 2,
            "layer_types": ["linear_attention", "full_attention"],
        },
        "hunyuan_vl": {"rope_scaling": {"type": "xdrope", "alpha": 1000.0, "xdrope_section": [4] * 4}},
        "limite": {"rope_n_pairs": 8, "ve_dim": 32, "global_layers": [1], "softcap_logits": _SOFTCAP},
        "llava llava_next multi_modality": {"model_type": "llama"},
        "mimo_v2": _LM["mimo_v2_flash"],
        "mistral3": _LM["ministral3"] | {"model_type": "ministral3"},
        "mistral5": {
            "hybrid_layer_pattern": "M-*E",
            "num_key_value_heads": 1,
            "num_residuals": 2,
            "max_forget": 0.5,
            "gdp": {"n_qk_heads": 4, "n_v_heads": 4, "qk_head_dim": 32, "v_head_dim": 32, "conv_kernel_size": 4}
            | {"num_householder": 2, "norm_eps": 1e-5, "decay": {"lower_bound": -5.0}},
            "dsa": {"n_heads": 2, "head_dim": 32, "topk": WINDOW, "norm_eps": 1e-5},
            "moe": {"num_experts": 8, "num_experts_per_tok": 2, "expert_hidden_dim": 64, "expert_latent_dim": 64}
            | {"routed_scale": 1.5, "router_bias_space": "score"},
        },
        "moondream3": {"num_key_value_heads": 4},
        "nemotron_h_nano_omni": _LM["nemotron_h"],
        "nemotron_nas": _LM["nemotron-nas"],
        "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe paddleocr_vl": {"rope_scaling": _MROPE},
        "paligemma": {"model_type": "gemma"},
        "raon1_mini": {"rda_config": {"rda_layers": [1], "mla_layers": [2]}},
    }
)
"""What a language model's configuration needs beyond those tables."""

_HEAD = dict.fromkeys(("hidden_size", "width", "feedforward"), 128) | {"routing_layers": 1, "layers": 1, "heads": 4}
_ADAPTER = dict.fromkeys(("hidden_size", "intermediate_size", "text_hidden_size"), 128) | {
    "num_attention_heads": 4,
    "head_dim": 32,
    "vit_layers": [-1],
    "vision_feature_layer": [1],
}
OUTER = named(
    {
        "aya_vision internvl_chat llava_bunny paligemma": {"vision_config": {"model_type": "siglip_vision_model"}},
        "clef": {"head_config": _HEAD},
        "lfm3_vl": {"vision_config": _LM["lfm2"]},
        "deepseek_vl_v2 deepseekocr deepseekocr_2 unlimited_ocr unlimited_svg": {
            "vision_config": {"model_type": "vision"}
        },
        "florence2": {"vision_config": {"num_heads": [4] * 4}},
        "llava llava_next": {"vision_config": {"model_type": "clip_vision_model"}},
        "molmo3": {"vision_config": {"num_key_value_heads": 4}, "adapter_config": _ADAPTER},
        "molmo_point": {"adapter_config": _ADAPTER},
        "sensenova_loop": {"loop_settings": {"start": 0, "end": 2, "eval_count": 2, "counts": [2]}},
        "multi_modality": {
            "vision_config": {"model_type": "vision", "params": {}},
            "projector_config": {"cls": "MlpProjector", "params": {"projector_type": "mlp_gelu", "depth": 2}},
        },
    }
)
"""The same for the rest of the configuration."""

_QWEN = {"patch_size": PATCH, "num_position_embeddings": 16}
WITH_IMAGE = named(
    {
        "qwen2_vl": _QWEN | {"embed_dim": 128},
        "qwen2_5_vl": _QWEN | {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]},
        "qwen3_vl qwen3_vl_moe": _QWEN | {"deepstack_visual_indexes": [0, 1]},
        "qwen3_5 qwen3_5_moe": _QWEN,
        "gemma4": {"patch_size": PATCH, "pooling_kernel_size": 2, "position_embedding_size": 64},
        "llava": {"patch_size": PATCH, "image_size": PATCH * PATCHES},
    }
)
"""The architectures that are also run with an image, and what their vision towers then need."""

LEFT_OUT = named(
    {
        "colidefics3 d1_lfm3_omni d1_lfm3_vl minicpm_ocr_jev qwen3_vl_embedding sam3 sam3_1": "they generate no text",
        "diffusion_gemma": "it generates by diffusion, in a loop of its own",
        "lfm3_audio lfm3_omni qwen3_omni_moe": "their speech models have configurations of their own",
        "muse_spark": "it calls a Metal kernel on every device, so the CPU cannot run it",
        "nemotron_parse nemotron_parse_v3_5": "they take no prompt without an image",
        "prism_hadamard_qwen35": "it needs a packed checkpoint",
    }
)

ar = import_module("mlx_vlm.generate.ar")  # The package hides this module behind a function.
_UNQUANTIZED = ("afm7", "ergo", "ernie5_5_moe", "limite", "mistral_large4")
"""Some of their layers cannot take ``nn.quantize``'s defaults."""
_UNCHUNKED = ("phi", "phixtral", "qwen", "recurrent_gemma", "stablelm", "zaya1_vl")
"""mlx-vlm's chunked prefill passes ``inputs=``, which these name otherwise. They fail without us too."""
_PARTS = ("text", "vision", "perceiver", "projector", "audio")


def _package(name):
    return import_module(f"mlx_vlm.models.{name}")


def architectures():
    """Return the names of those that ``generate_step`` can take."""
    names = (each.name for each in pkgutil.iter_modules(mlx_vlm.models.__path__) if each.ispkg)
    return [
        name
        for name in names
        if name not in LEFT_OUT and hasattr(getattr(_package(name), "Model", None), "get_input_embeddings")
    ]


def _section(kind, name):
    """A section's own default names its ``model_type`` best."""
    return tiny_fields([kind], SIZES, REQUIRED | {"model_type": name})


def configuration(name, image=False, **overrides):
    """Return what the model's ``config.json`` would hold. ``overrides`` are for the language model."""
    package = _package(name)
    config = _section(package.ModelConfig, name) | {"model_type": name}
    own = {field.name for field in dataclasses.fields(package.ModelConfig)}
    for part in _PARTS:
        if f"{part}_config" in own and dataclasses.is_dataclass(
            kind := getattr(package, f"{part.title()}Config", None)
        ):
            config[f"{part}_config"] = _section(kind, name)
    text = TEXT.get(name, {}) | overrides
    if image:
        text = {"vocab_size": 2 * VOCABULARY, "vocab_size_per_layer_input": 2 * VOCABULARY} | text
        config["vision_config"] |= WITH_IMAGE[name]
        config |= {
            "image_token_id": IMAGE_TOKEN,
            "image_token_index": IMAGE_TOKEN,
            "vision_start_token_id": VISION_START,
        }
    if "text_config" in config:
        config["text_config"] |= text
        config = config["text_config"] | config | text | {"model_type": name}  # Some read these at the top.
    else:
        config |= text
    for key, value in OUTER.get(name, {}).items():
        config[key] = config.get(key, {}) | value if key.endswith("_config") and value else value
    return config


def build(name, dtype=mx.float32, quantized=True, seed=0, image=False, **overrides):
    """Return the model in evaluation mode. Unless ``image`` is set, its towers stay lazy and are not to be called."""
    package, config = _package(name), configuration(name, image, **overrides)
    config = {"text_config": {}, "vision_config": {}, "audio_config": {}} | config
    mx.random.seed(seed)  # For experts that are born quantized.
    with mx.stream(mx.cpu):
        model = package.Model(update_module_configs(package.ModelConfig.from_dict(config), package, config, _PARTS))
        language = model.language_model
        if name == "phi3small":  # These would lie outside the logits.
            language._dummy_tokenizer_ids = mx.array([], mx.int32)
        if name == "phi3_v":  # Its tower has a fixed size, and lies inside the language model.
            language.model.vision_embed_tokens = None
        tiny_models.draw_weights(model if image else language, dtype, quantized and name not in _UNQUANTIZED, seed)
    model.eval()
    return model


def prompt(name, length, image=False, seed=0, patches=PATCHES):
    """Return what a processor would make of ``length`` tokens, with an image after the third if ``image`` is set."""
    ids = tiny_models.tokens(1, length, seed).astype(mx.int32)
    if not image:
        return {"input_ids": ids, "pixel_values": None} | ({"prefill_step_size": None} if name in _UNCHUNKED else {})
    if name.startswith("qwen"):
        shape, inputs = (patches**2, 2 * 3 * PATCH**2), {"image_grid_thw": mx.array([[1, patches, patches]])}
    else:
        shape, inputs = (1, 3, patches * PATCH, patches * PATCH), {}
    marks = mx.array([[VISION_START] + [IMAGE_TOKEN] * (patches**2 // (1 if name == "llava" else 4))])
    ids = mx.concatenate([ids[:, :3], marks, ids[:, 3:]], axis=1)
    if name == "gemma4":
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).astype(mx.int32)
    return {"input_ids": ids, "pixel_values": mx.array(np.random.default_rng(seed).random(shape, np.float32)), **inputs}


def _on_the_default_device():
    """mlx-vlm makes its stream once, on the GPU if there is one."""
    stream = mx.default_stream(mx.cpu) if mx.default_device() == mx.cpu else ar.generation_stream
    return mock.patch.object(ar, "generation_stream", stream)


def logits(model, inputs, steps, **options):
    """Run mlx-vlm's own loop on a prompt, force ``steps`` seeded tokens on it, and return the logits that it saw."""
    seen, forced = [], iter(tiny_models.tokens(steps + 1, 1, seed=steps))

    def note(_tokens, values):
        seen.append(values)
        return values

    options |= {"max_tokens": steps, "logits_processors": [note], "sampler": lambda _: next(forced)}
    with _on_the_default_device():
        list(ar.generate_step(model=model, mask=None, **inputs, **options))
    return mx.concatenate(seen)


def batch_log_probabilities(model, prompts, lengths):
    """Run the batching of mlx-vlm's server, with forced tokens. The prompts join one by one."""
    forced, found = count(), [[] for _ in prompts]
    tokenizer = SimpleNamespace(stopping_criteria=StoppingCriteria([-1], SimpleNamespace(eos_token_ids=[-1])))

    def sampler(logprobs):
        return mx.full(len(logprobs), next(forced), mx.int32)

    with _on_the_default_device():
        batch = ar.BatchGenerator(model.language_model, tokenizer, sampler=sampler, prefill_batch_size=1)
        for inputs, length in zip(prompts, lengths, strict=True):
            features = model.get_input_embeddings(**inputs).to_dict()
            given = {name: value for name, value in features.items() if value is not None}
            batch.insert(inputs["input_ids"].tolist(), length, [given])
        while sum(map(len, found)) < sum(lengths):
            for response in batch.next()[1]:
                found[response.uid].append(response.token_logprob)
        batch.close()
    return np.concatenate(found)
