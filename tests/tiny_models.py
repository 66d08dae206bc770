"""A seeded, tiny, 4-bit model of each mlx-lm architecture."""

import dataclasses
import os
import pkgutil
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from backend_cuda.compiler.frontend.integers import Scope, narrowing
from backend_cuda.kv.contexts import Contexts
from backend_cuda.kv.roles import Roles
from backend_cuda.kv.sessions import Session
from backend_cuda.kv.trace_step import trace_step
from backend_cuda.runtime import device

VOCABULARY, WINDOW, LAYERS = 128, 8, 2


def named(table):
    return {name: value for names, value in table.items() for name in names.split()}


SIZES = named(
    {
        "vocab_size num_vocab vocab_size_per_layer_input": VOCABULARY,
        "num_hidden_layers num_layers n_layer n_layers num_transformer_layers": LAYERS,
        "hidden_size d_model model_dim n_embd hidden_dim block_dim mamba_d_ssm": 128,
        "intermediate_size ffn_hidden_size ff_intermediate_size n_inner intermediate_size_mlp block_ff_dim": 128,
        "dense_intermediate_size": 128,
        "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size": 64,
        "moe_shared_expert_intermediate_size share_expert_dim hidden_size_per_layer_input": 64,
        "kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim o_lora_rank laurel_rank": 64,
        "head_dim qk_rope_head_dim kv_channels hidden_size_per_head global_head_dim index_head_dim": 32,
        "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head swa_head_dim": 32,
        "num_attention_heads num_heads n_head n_heads swa_num_attention_heads linear_num_value_heads": 4,
        "mamba_num_heads mamba_n_heads": 4,
        "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups swa_num_key_value_heads": 2,
        "linear_num_key_heads index_n_heads n_shared_head": 2,
        "num_experts n_routed_experts num_local_experts moe_num_experts": 8,
        "num_experts_per_tok num_experts_per_token moe_topk moe_top_k top_k_experts": 2,
        "sliding_window sliding_window_size attention_window_size window_size attention_chunk_size": WINDOW,
        "loop_window_size index_topk": WINDOW,
        "state_size ssm_state_size mamba_d_state": 32,
        "full_attention_interval sliding_window_pattern layer_group_size no_rope_layer_interval n_group": 2,
        "first_k_dense_replace num_dense_layers topk_group global_attn_every_n_layers": 1,
        "num_kv_shared_layers": 0,
    }
)
"""Given to every configuration that has the field."""

REQUIRED = named(
    {
        "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps": 1e-5,
        "rope_theta swa_rope_theta rotary_emb_base rope_local_base_freq": 10000.0,
        "max_position_embeddings n_positions n_ctx block_size model_max_length": 2048,
        "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias tie_word_embeddings use_cla": False,
        "use_mixed_mlp_moe block_auto_adjust_ff_dim add_full_attention_sink_bias": False,
        "norm_topk_prob use_qk_norm qk_norm post_norm use_conv_bias use_expert_bias use_qkv_bias": True,
        "mla_scale_kv_lora mla_scale_q_lora add_swa_attention_sink_bias linear_allow_neg_eigval": True,
        "altup_correct_scale": True,
        "n_shared_experts num_shared_experts num_shared_expert decoder_sparse_step moe_layer_freq n_groups": 1,
        "interleave_moe_layer_step group_norm_size mamba_expand attn_layer_offset expert_layer_offset": 1,
        "num_kv_reuse_layers altup_active_idx": 1,
        "attn_layer_period expert_layer_period cla_share_factor dense_attention_every_n_layers zero_expert_num": 2,
        "altup_num_inputs conv_window": 2,
        "conv_kernel conv_L_cache conv1d_width linear_conv_kernel_dim mamba_d_conv": 4,
        "routed_scaling_factor embedding_multiplier logits_scaling scale_depth scale_emb": 1.5,
        "block_ffn_dim_multiplier": 1.5,
        "attention_multiplier residual_multiplier partial_rotary_factor rotary_pct": 0.5,
        "final_logit_softcapping logits_soft_cap gegelu_limit altup_coef_clip": 30.0,
        "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim time_step_rank dim_model_base": 64,
        "block_multiple_of ffn_dim_divisor": 64,
        "rotary_dim": 16,
        "rope_scaling activation_sparsity_pattern": None,
    }
) | {
    "layer_types": ["sliding_attention", "full_attention"],
    "mlp_only_layers": [],
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "hidden_act": "relu2",
    "zero_expert_type": "identity",
    "attention_method": "MLA",
    "time_step_limit": (0.0, 100.0),
    "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 32},
}
"""Given to those that have no default for it."""

_ROPE = REQUIRED["rope_parameters"]
_ROPE_BY_LAYER = {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}}
_LLAMA_4_ROPE = {"rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 8}}
_LONG_ROPE = {"type": "longrope", "short_factor": 1.0, "long_factor": 2.0, "short_mscale": 1.0, "long_mscale": 1.2}
OVERRIDES = named(
    {
        "baichuan_m1": {"sliding_window_layers": [0]},
        "dbrx": {
            "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
            "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
        },
        "deepseek_v2": {"rope_scaling": {"factor": 4.0, "mscale_all_dim": 1.0}},
        "exaone4": {"sliding_window_pattern": "LG"},
        "exaone_moe": {"is_moe_layer": [False, True]},
        "gemma3n": {"activation_sparsity_pattern": [0.5, 0.0]},
        "gptj": {"rotary_dim": 16},
        "granitemoehybrid": {
            "layer_types": ["mamba", "attention"],
            "mamba_d_conv": 4,
            "mamba_n_groups": 1,
            "mamba_conv_bias": True,
        },
        "hunyuan": {"rope_scaling": {"alpha": 1000.0, "factor": 1.0, "type": "dynamic"}},
        "kimi_k3": {"linear_attn_config": REQUIRED["linear_attn_config"] | {"short_conv_kernel_size": 4}},
        "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"]},
        "llama4": {"num_experts_per_tok": 1, "num_hidden_layers": 4},
        "llama4_text": {"no_rope_layers": [1, 0]},
        "mellum spark2_5": _ROPE_BY_LAYER,
        "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "swa_v_head_dim": 64},
        "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 2048}},
        "minimax_m3_vl": {"mlp_layer_types": ["dense", "sparse"]},
        "ministral3 mistral4": _LLAMA_4_ROPE,
        "nemotron-nas": {"block_configs": [{"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.5}}] * LAYERS},
        "nemotron_h": {
            "hybrid_override_pattern": ["M", "*", "E", "-"],
            "num_hidden_layers": 4,
            "routed_scaling_factor": 1.5,
            "time_step_limit": REQUIRED["time_step_limit"],
        },
        "olmo3 cohere2": {"layer_types": REQUIRED["layer_types"]},
        "openelm": {"num_query_heads": [4, 4], "num_kv_heads": [2, 2], "ffn_multipliers": [1.0, 1.0]},
        "phimoe": {"rope_scaling": _LONG_ROPE},
        "qwen3": {"rope_theta": 10000.0},
        "seed_oss": {"tie_word_embeddings": False},
        "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    }
)

TEXT_MODELS = {name: name for name in ("gemma3n", "kimi_k3", "kimi_vl", "llama4", "minimax_m3_vl")} | {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
"""Wrappers, and the architecture of their ``text_config``."""

_LEFT_OUT = (
    "activations base bitlinear_layers cache gated_delta mla pipeline rope_utils ssm switch_layers "  # Not models.
    "bitnet muse_spark "  # Need a Metal kernel.
    "olmo "  # Needs PyTorch.
    "prism_hadamard_qwen35"  # Needs a packed checkpoint.
)
ARCHITECTURES = [
    each.name for each in pkgutil.iter_modules(mlx_lm.models.__path__) if each.name not in _LEFT_OUT.split()
]


def tiny_fields(kinds, sizes=SIZES, required=REQUIRED):
    """Return what the two tables have for the fields of these dataclasses."""
    config = {}
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):
        if field.name in sizes:
            config[field.name] = sizes[field.name]
        elif field.name in required and field.default is field.default_factory is dataclasses.MISSING:
            config[field.name] = required[field.name]
    return config


def configuration(name, **overrides):
    """Return what the model's ``config.json`` would hold."""
    module = import_module(f"mlx_lm.models.{name}")
    config = tiny_fields(kind for kind in vars(module).values() if dataclasses.is_dataclass(kind))
    config |= {"model_type": name, **OVERRIDES.get(name, {}), **overrides}
    if name in TEXT_MODELS:
        text = config if TEXT_MODELS[name] == name else configuration(TEXT_MODELS[name], **overrides)
        return config | {"text_config": dict(text)}
    return config


def draw_weights(model, dtype=mx.float32, quantized=True, seed=0):
    """Give a module seeded weights, and evaluate them."""
    rng = np.random.default_rng(seed)

    def drawn(key, like):
        if like.ndim < 2:
            values = rng.normal(key.endswith(("weight", "scale")), 0.2, like.shape)
        else:
            values = rng.standard_normal(like.shape, np.float32) / max(like.shape[-1], 4) ** 0.5
        return key, mx.array(np.asarray(values, np.float32)).astype(dtype)

    floats = [(key, x) for key, x in tree_flatten(model.parameters()) if mx.issubdtype(x.dtype, mx.floating)]
    model.load_weights([drawn(*each) for each in floats], strict=False)
    if quantized:
        nn.quantize(
            model, 64, 4, class_predicate=lambda _, m: hasattr(m, "to_quantized") and m.weight.shape[-1] % 64 == 0
        )
    mx.eval(model.state)


def build(name, dtype=mx.float32, quantized=True, seed=0, **overrides):
    """Return the model in evaluation mode. ``overrides`` go into its configuration."""
    module = import_module(f"mlx_lm.models.{name}")
    with mx.stream(mx.cpu):
        model = module.Model(module.ModelArgs.from_dict(configuration(name, **overrides)))
        if name == "phi3small":  # These would lie outside the logits.
            model._dummy_tokenizer_ids = mx.array([], mx.int32)
        draw_weights(model, dtype, quantized and name != "afm7", seed)  # Its layers refuse nn.quantize's arguments.
    return model.eval()


def tokens(batch, length, seed=0):
    return mx.array(np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length), np.uint32))


@contextmanager
def on_the_cpu():
    """Run op by op in plain MLX, whichever backend is active."""
    with (
        mx.stream(mx.cpu),
        mock.patch.object(device, "target", return_value=None),
        mock.patch.dict(os.environ, EDGE0_STEP="0"),
    ):
        yield


def prefilled(model, lengths=5):
    """Return a cache after a prompt that ran op by op. A list of lengths gives ``batch_generate``'s batch caches."""
    if isinstance(lengths, int):
        cache = make_prompt_cache(model)
        with mock.patch.dict(os.environ, EDGE0_STEP="0"):
            mx.eval(model(tokens(1, lengths, seed=lengths), cache=cache), [each.state for each in cache])
        return cache
    singles = {length: prefilled(model, length) for length in set(lengths)}
    return [layers[0].merge(layers) for layers in zip(*map(singles.get, lengths), strict=True)]


def traced_step(model, cache, step_tokens):
    """Return a decode step's graph, arrays and integers. The outputs are the caches' new arrays, then the logits."""
    session = Session(cache, step_tokens.shape[1], rounded=True)
    step_tokens = session.padded(step_tokens)
    contexts = Contexts([step_tokens], Roles([None]), session.tokens)
    with narrowing(Scope(session.integers())):
        traced = trace_step(lambda proxies, arrays, _: [model(arrays[0], cache=proxies)], session, contexts)
    session.prepare()
    arrays, integers = [*session.arrays, step_tokens], session.integers()
    session.end()
    mx.eval(arrays)
    written = [node for node in traced.state if 0 not in node.shape]  # Values of no width are only handed on.
    return traced.sized([*written, *traced.results], session.capacities), arrays, integers
