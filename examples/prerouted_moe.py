"""A small mixture of experts with Edge0's two additions, in plain MLX and with seeded random weights.

    EDGE0_BACKEND=cuda python examples/prerouted_moe.py

LoRA runs beside the 4-bit projections and is never merged into them. A prerouter head in each layer picks the next
layer's experts one token ahead, which is what gives a streaming engine the time to fetch them.
"""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

VOCABULARY, WIDTH, HEADS, LAYERS, EXPERTS, TOP_K, RANK = 256, 128, 2, 3, 16, 2, 8


@dataclass
class Memory:
    """What one layer keeps between tokens."""

    keys: mx.array | None = None
    values: mx.array | None = None
    predicted: mx.array | None = None


class LoraLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, scale: float) -> None:
        super().__init__()
        self.base = nn.QuantizedLinear(inputs, outputs, bias=False)
        self.down, self.up = nn.Linear(inputs, RANK, bias=False), nn.Linear(RANK, outputs, bias=False)
        self.scale = scale

    def __call__(self, x: mx.array) -> mx.array:
        return self.base(x) + self.scale * self.up(self.down(x))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shape = (EXPERTS, WIDTH, WIDTH)
        self.gate, self.up, self.down = (list(mx.quantize(mx.random.normal(shape) / WIDTH**0.5)) for _ in range(3))

    def __call__(self, x: mx.array, chosen: mx.array) -> mx.array:
        x = mx.expand_dims(x, (-2, -3))
        gate, up = (mx.gather_qmm(x, *packed, rhs_indices=chosen) for packed in (self.gate, self.up))
        return mx.gather_qmm(nn.silu(gate) * up, *self.down, rhs_indices=chosen).squeeze(-2)


class Layer(nn.Module):
    def __init__(self, lora_scale: float) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = LoraLinear(WIDTH, 3 * WIDTH, lora_scale), LoraLinear(WIDTH, WIDTH, lora_scale)
        self.rope = nn.RoPE(WIDTH // HEADS)
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()
        self.prerouter = nn.Sequential(nn.Linear(WIDTH + EXPERTS, 64), nn.GELU(), nn.Linear(64, EXPERTS))

    def attend(self, x: mx.array, memory: Memory) -> mx.array:
        q, k, v = mx.split(mx.unflatten(self.qkv(x), -1, (3 * HEADS, -1)).swapaxes(1, 2), 3, axis=1)
        offset = 0 if memory.keys is None else memory.keys.shape[2]
        q, k = self.rope(q, offset), self.rope(k, offset)
        if offset:
            k, v = mx.concatenate([memory.keys, k], axis=2), mx.concatenate([memory.values, v], axis=2)
        memory.keys, memory.values = k, v
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask="causal")
        return self.out(mixed.swapaxes(1, 2).flatten(-2))

    def __call__(self, x: mx.array, memory: Memory) -> tuple[mx.array, mx.array]:
        """Return the output, and the next layer's routing scores for the next token."""
        x = x + self.attend(self.attention_norm(x), memory)
        h = self.experts_norm(x)
        scores = memory.predicted if x.shape[1] == 1 and memory.predicted is not None else self.router(h)
        chosen = mx.argpartition(-scores, TOP_K - 1)[..., :TOP_K]
        weights = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1)
        x = x + (self.experts(h, chosen) * weights[..., None]).sum(-2)
        used = (chosen[:, -1:, :, None] == mx.arange(EXPERTS)).sum(-2)
        return x, self.prerouter(mx.concatenate([h[:, -1:], used], axis=-1))


class Model(nn.Module):
    def __init__(self, lora: bool = True, prerouter: bool = True) -> None:
        super().__init__()
        self.embedding = nn.QuantizedEmbedding(VOCABULARY, WIDTH)
        self.layers = [Layer(lora_scale=2.0 * lora) for _ in range(LAYERS)]
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.QuantizedLinear(WIDTH, VOCABULARY, bias=False)
        self.prerouted = prerouter

    def __call__(self, tokens: list[int], memories: list[Memory]) -> mx.array:
        """Return the logits of the token after ``tokens``."""
        x, prediction = self.embedding(mx.array([tokens])), None
        for layer, memory in zip(self.layers, memories, strict=True):
            x, for_next_layer = layer(x, memory)
            memory.predicted, prediction = prediction if self.prerouted else None, for_next_layer
        return self.head(self.norm(x[0, -1]))


def generate(model: Model, prompt: list[int], count: int) -> list[int]:
    memories, tokens = [Memory() for _ in model.layers], []
    for _ in range(count):
        tokens.append(model(tokens[-1:] or prompt, memories).argmax().item())
    return tokens


if __name__ == "__main__":
    for name, options in {"both": {}, "no LoRA": {"lora": False}, "no prerouter": {"prerouter": False}}.items():
        mx.random.seed(0)
        print(f"{name:>12}:", *generate(Model(**options), list(b"Hello"), 12))
