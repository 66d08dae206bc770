"""What a checkpoint of each Edge0 tier holds.

The small size shrinks the widths and the vocabulary. It keeps the layers and the experts, whose counts Edge0 fixes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import sqrt
from typing import Any

from backend_cuda.synthetic.edge0_tensors import GROUP_SIZE, Tensor, dense, quantized

_RANK = 16
_BRANCH = 0.25
"""The gain of a projection back into the residual stream. With more, the layers drown the token and routes repeat."""
_ROUTED = 0.06
"""That of a routed expert. With more, one near tie decided the other way changes every later route."""


@dataclass
class Contents:
    vocabulary: int
    end_of_turn: int
    shards: int
    config: dict[str, Any] = field(default_factory=dict)
    base: list[Tensor] = field(default_factory=list)
    lora: list[Tensor] = field(default_factory=list)
    prerouter: list[Tensor] = field(default_factory=list)

    def linear(self, module: str, rows: int, width: int, gain: float = 1, lora: bool = True) -> None:
        self.base += quantized(module, rows, width, gain=gain)
        if lora:
            self.lora.append(dense(f"{module}.lora_A", _RANK, width, dtype="F16"))
            self.lora.append(dense(f"{module}.lora_B", rows, _RANK, dtype="F16", gain=gain / 8))

    def norm(self, module: str, width: int) -> None:
        self.base.append(Tensor(f"{module}.weight", (width,), mean=1, deviation=0.1))

    def mlp(self, module: str, hidden: int, width: int, lora: bool) -> None:
        self.linear(f"{module}.gate_proj", width, hidden, lora=lora)
        self.linear(f"{module}.up_proj", width, hidden, lora=lora)
        self.linear(f"{module}.down_proj", hidden, width, _BRANCH, lora)

    def experts(self, module: str, count: int, hidden: int, width: int) -> None:
        self.base += quantized(f"{module}.gate_proj", count, width, hidden)
        self.base += quantized(f"{module}.up_proj", count, width, hidden)
        self.base += quantized(f"{module}.down_proj", count, hidden, width, gain=_ROUTED)

    def ends(self, embedding: str, norm: str, head: str, hidden: int) -> None:
        self.base += quantized(embedding, self.vocabulary, hidden, gain=sqrt(hidden))
        self.norm(norm, hidden)
        self.linear(head, self.vocabulary, hidden, gain=2, lora=False)

    def heads(self, owners: Iterable[int], hidden: int, experts: int, width: int) -> None:
        features = hidden + 2 * experts
        shapes = {"fc1": (width, features), "fc2": (experts, width), "linear_init": (experts, features)}
        for owner in owners:
            self.prerouter += (dense(f"layers.{owner}.{part}.weight", *shapes[part], dtype="F16") for part in shapes)


def _quantization(eight_bit: Iterable[str] = ()) -> dict[str, Any]:
    overrides = {module: {"group_size": GROUP_SIZE, "bits": 8} for module in eight_bit}
    settings = {"group_size": GROUP_SIZE, "bits": 4, "mode": "affine", **overrides}
    return {"quantization": settings, "quantization_config": settings}


def ling(full: bool) -> Contents:
    """Edge0-8B: Kimi delta attention, with latent attention in every fourth layer."""
    hidden, heads, head, rope, width, dense_width = (
        (1536, 16, 128, 64, 512, 4608) if full else (128, 2, 32, 16, 64, 192)
    )
    (q_rank, kv_rank), layers, experts = (256, 512) if full else (64, 64), 24, 128
    out = Contents(157184, 156895, shards=1) if full else Contents(512, 511, shards=1)
    out.ends("model.word_embeddings", "model.norm", "lm_head", hidden)
    for index in range(layers):
        layer = f"model.layers.{index}"
        attention, inner = f"{layer}.attention", heads * head
        out.norm(f"{layer}.input_layernorm", hidden)
        out.norm(f"{layer}.post_attention_layernorm", hidden)
        if index % 4 == 3:
            out.linear(f"{attention}.q_a_proj", q_rank, hidden, lora=False)
            out.norm(f"{attention}.q_a_layernorm", q_rank)
            out.linear(f"{attention}.q_b_proj", heads * (head + rope), q_rank)
            out.linear(f"{attention}.kv_a_proj_with_mqa", kv_rank + rope, hidden, lora=False)
            out.norm(f"{attention}.kv_a_layernorm", kv_rank)
            out.linear(f"{attention}.kv_b_proj", 2 * inner, kv_rank)
            out.linear(f"{attention}.g_proj", heads, hidden)
            out.linear(f"{attention}.dense", hidden, inner, 4 * _BRANCH)
        else:
            for name in "qkvfg":
                out.linear(f"{attention}.{name}_proj", inner, hidden)
            out.base += (dense(f"{attention}.{name}_conv1d.weight", inner, 1, 4) for name in "qkv")
            out.linear(f"{attention}.b_proj", heads, hidden)
            out.base.append(Tensor(f"{attention}.A_log", (heads,), "F32", deviation=0.2))
            out.base.append(Tensor(f"{attention}.dt_bias", (inner,), "F32", mean=-4, deviation=1))
            out.norm(f"{attention}.o_norm", head)
            out.linear(f"{attention}.o_proj", hidden, inner, _BRANCH)
        if index == 0:
            out.mlp(f"{layer}.mlp", hidden, dense_width, lora=True)
        else:
            out.base.append(dense(f"{layer}.mlp.gate.weight", experts, hidden))
            out.base.append(Tensor(f"{layer}.mlp.gate.expert_bias", (experts,), "F32", deviation=0.01))
            out.experts(f"{layer}.mlp.experts", experts, hidden, width)
            out.mlp(f"{layer}.mlp.shared_experts", hidden, width, lora=False)
    out.heads(range(7, 23), hidden, experts, width)
    out.config = {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "eos_token_id": out.end_of_turn,
        "vocab_size": out.vocabulary,
        "hidden_size": hidden,
        "intermediate_size": dense_width,
        "num_hidden_layers": layers,
        "layer_group_size": 4,
        "first_k_dense_replace": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head,
        "q_lora_rank": q_rank,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": head,
        "qk_rope_head_dim": rope,
        "v_head_dim": head,
        "rope_theta": 6_000_000,
        "max_position_embeddings": 131072,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": width,
        "moe_shared_expert_intermediate_size": width,
        "tie_word_embeddings": False,
        **_quantization(),
    }
    return out


def qwen(full: bool) -> Contents:
    """Edge0-35B: the gated delta rule, with grouped-query attention in every fourth layer."""
    hidden, heads, kv_heads, head, width = (2048, 16, 2, 256, 512) if full else (128, 2, 1, 64, 64)
    (key_heads, value_heads, linear_head), layers, experts = (16, 32, 128) if full else (1, 2, 32), 40, 256
    out = Contents(248320, 248046, shards=4) if full else Contents(512, 511, shards=4)
    out.ends("language_model.model.embed_tokens", "language_model.model.norm", "language_model.lm_head", hidden)
    gates: dict[str, int] = {}
    for index in range(layers):
        layer = f"language_model.model.layers.{index}"
        out.norm(f"{layer}.input_layernorm", hidden)
        out.norm(f"{layer}.post_attention_layernorm", hidden)
        if index % 4 == 3:
            attention = f"{layer}.self_attn"
            out.linear(f"{attention}.q_proj", 2 * heads * head, hidden)
            out.linear(f"{attention}.k_proj", kv_heads * head, hidden)
            out.linear(f"{attention}.v_proj", kv_heads * head, hidden)
            out.linear(f"{attention}.o_proj", hidden, heads * head, 2 * _BRANCH)
            out.norm(f"{attention}.q_norm", head)
            out.norm(f"{attention}.k_norm", head)
        else:
            attention, inner = f"{layer}.linear_attn", value_heads * linear_head
            mixed = 2 * key_heads * linear_head + inner
            for name, rows in {"qkv": mixed, "z": inner, "a": value_heads, "b": value_heads}.items():
                out.linear(f"{attention}.in_proj_{name}", rows, hidden)
            out.base.append(Tensor(f"{attention}.conv1d.weight", (mixed, 4, 1), deviation=0.5))
            out.base.append(Tensor(f"{attention}.A_log", (value_heads,), "F32", deviation=0.5))
            out.base.append(Tensor(f"{attention}.dt_bias", (value_heads,), mean=-3, deviation=1))
            out.norm(f"{attention}.norm", linear_head)
            out.linear(f"{attention}.out_proj", hidden, inner, _BRANCH)
        gates |= {f"{layer}.mlp.gate": experts, f"{layer}.mlp.shared_expert_gate": 1}
        out.experts(f"{layer}.mlp.switch_mlp", experts, hidden, width)
        out.mlp(f"{layer}.mlp.shared_expert", hidden, width, lora=True)
    for module, rows in gates.items():
        out.base += quantized(module, rows, hidden, bits=8)
    out.heads(range(6, 39), hidden, experts, width)
    text = {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": out.vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": linear_head,
        "linear_value_head_dim": linear_head,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
        "max_position_embeddings": 262144,
        "num_experts": experts,
        "num_experts_per_tok": 8,  # Edge0 lowers it to 4.
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
        "tie_word_embeddings": False,
    }
    out.config = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "eos_token_id": out.end_of_turn,
        "text_config": text,
        **_quantization(gates),
    }
    return out


TIERS = {"8b": ling, "35b": qwen}
