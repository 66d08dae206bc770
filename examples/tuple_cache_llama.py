"""A Llama written by hand in plain MLX, whose cache is a list of ``(keys, values)`` that grow by concatenation.

    EDGE0_BACKEND=cuda python examples/tuple_cache_llama.py --size 1b

It imports nothing but MLX. The weights are random, so the script prints its speed and no text.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx
import mlx.nn as nn

KeysValues = tuple[mx.array, mx.array]


@dataclass
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    rope_base: float = 500000.0


SIZES = {
    "tiny": Config(vocabulary=256, width=128, hidden=256, layers=2, heads=2, kv_heads=1),
    "1b": Config(vocabulary=128256, width=2048, hidden=8192, layers=16, heads=32, kv_heads=8),
}


class Attention(nn.Module):
    def __init__(self, config: Config, fast: bool) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.fast = config.heads, config.kv_heads, fast
        head_width = config.width // config.heads
        self.scale = head_width**-0.5
        self.wq = nn.Linear(config.width, config.width, bias=False)
        self.wk = nn.Linear(config.width, config.kv_heads * head_width, bias=False)
        self.wv = nn.Linear(config.width, config.kv_heads * head_width, bias=False)
        self.wo = nn.Linear(config.width, config.width, bias=False)
        self.rope = nn.RoPE(head_width, base=config.rope_base)

    def __call__(
        self, x: mx.array, mask: mx.array | None = None, cache: KeysValues | None = None
    ) -> tuple[mx.array, KeysValues]:
        batch, length, _ = x.shape
        queries = self.wq(x).reshape(batch, length, self.heads, -1).transpose(0, 2, 1, 3)
        keys = self.wk(x).reshape(batch, length, self.kv_heads, -1).transpose(0, 2, 1, 3)
        values = self.wv(x).reshape(batch, length, self.kv_heads, -1).transpose(0, 2, 1, 3)

        if cache is not None:
            old_keys, old_values = cache
            queries = self.rope(queries, offset=old_keys.shape[2])
            keys = self.rope(keys, offset=old_keys.shape[2])
            keys = mx.concatenate([old_keys, keys], axis=2)
            values = mx.concatenate([old_values, values], axis=2)
        else:
            queries, keys = self.rope(queries), self.rope(keys)

        if self.fast:
            out = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.scale, mask=mask)
        else:
            repeats = self.heads // self.kv_heads
            scores = (queries * self.scale) @ mx.repeat(keys, repeats, axis=1).transpose(0, 1, 3, 2)
            if mask is not None:
                scores = scores + mask
            weights = mx.softmax(scores.astype(mx.float32), axis=-1).astype(scores.dtype)
            out = weights @ mx.repeat(values, repeats, axis=1)
        return self.wo(out.transpose(0, 2, 1, 3).reshape(batch, length, -1)), (keys, values)


class Block(nn.Module):
    def __init__(self, config: Config, fast: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(config.width), nn.RMSNorm(config.width)
        self.attention = Attention(config, fast)
        self.gate = nn.Linear(config.width, config.hidden, bias=False)
        self.up = nn.Linear(config.width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def __call__(
        self, x: mx.array, mask: mx.array | None = None, cache: KeysValues | None = None
    ) -> tuple[mx.array, KeysValues]:
        attended, cache = self.attention(self.attention_norm(x), mask, cache)
        x = x + attended
        h = self.mlp_norm(x)
        return x + self.down(nn.silu(self.gate(h)) * self.up(h)), cache


class Llama(nn.Module):
    """With ``fast``, attention is ``mx.fast``'s. Without, it is spelled as two products and a softmax."""

    def __init__(self, config: Config, fast: bool = True) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = [Block(config, fast) for _ in range(config.layers)]
        self.norm = nn.RMSNorm(config.width)

    def __call__(self, tokens: mx.array, cache: list[KeysValues] | None = None) -> tuple[mx.array, list[KeysValues]]:
        """Several tokens are a prompt, which starts with no cache."""
        x = self.embedding(tokens)
        mask = None
        if tokens.shape[1] > 1:
            mask = nn.MultiHeadAttention.create_additive_causal_mask(tokens.shape[1], x.dtype)
        new_cache = []
        for index, layer in enumerate(self.layers):
            x, keys_values = layer(x, mask, None if cache is None else cache[index])
            new_cache.append(keys_values)
        return self.embedding.as_linear(self.norm(x)), new_cache

    def generate(self, prompt: mx.array) -> Iterator[int]:
        """Yield the likeliest tokens. This loop calls the layers one by one, and never the model as a whole."""
        x = self.embedding(prompt[None])
        mask = nn.MultiHeadAttention.create_additive_causal_mask(len(prompt), x.dtype)
        cache = []
        for layer in self.layers:
            x, keys_values = layer(x, mask)
            cache.append(keys_values)
        while True:
            token = mx.argmax(self.embedding.as_linear(self.norm(x[:, -1])), axis=-1)
            yield token.item()
            x = self.embedding(token[:, None])
            for index, layer in enumerate(self.layers):
                x, cache[index] = layer(x, cache=cache[index])


def generate(model: Llama, prompt: mx.array) -> Iterator[int]:
    """Yield the likeliest tokens, with one call of the model for each."""
    tokens, cache = prompt[None], None
    while True:
        logits, cache = model(tokens, cache)
        tokens = mx.argmax(logits[:, -1], axis=-1, keepdims=True)
        yield tokens.item()


def build(size: str = "tiny", bits: int = 4, dtype: mx.Dtype = mx.bfloat16, fast: bool = True) -> Llama:
    """Return a model with seeded random weights, which are quantized unless ``bits`` is 16."""
    mx.random.seed(0)
    model = Llama(SIZES[size], fast)
    model.set_dtype(dtype)
    if bits < 16:
        nn.quantize(model, bits=bits)
    mx.eval(model.parameters())
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=list(SIZES), default="tiny")
    parser.add_argument("--bits", type=int, default=4, help="16 for unquantized")
    parser.add_argument("--attention", choices=["fast", "spelled"], default="fast")
    parser.add_argument("--loop", choices=["model", "layers"], default="model", help="what is called for each token")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    model = build(args.size, args.bits, fast=args.attention == "fast")
    prompt = mx.arange(32)
    tokens = generate(model, prompt) if args.loop == "model" else model.generate(prompt)
    list(islice(tokens, 8))
    began = time.perf_counter()
    list(islice(tokens, args.tokens))
    print(f"{args.tokens / (time.perf_counter() - began):,.0f} tokens per second")


if __name__ == "__main__":
    main()
