"""mlx-vlm's TurboQuant cache. Some of its kernels are reached only if the one before them is withheld.

The "prod" codec gets widths that are no power of two. At the others, the package's own Python mixes two rotations.
"""

from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
from metal.harness import assert_close, randoms
from metal.survey.attention import SCALE, attend
from metal.survey.packages import agree, case, mac

NAME = "mlx_vlm.turboquant"


def without(*factories):
    stack = ExitStack()
    for name in factories:
        stack.enter_context(mock.patch.object(mac(NAME), name, lambda *_, **__: None))
    return stack


def restored(codec, x):
    return codec.dequantize(codec.quantize(x))


@case(
    ("_TurboQuantMSECodec", 64),
    ("_TurboQuantMSECodec", 96, "_fused_norot_quantize_kernel"),
    ("_TurboQuantProdCodec", 96),
)
def quantize(codec, width, *withheld):
    (x,) = randoms((1, 2, 1, width), dtype=mx.float32)
    with without(*withheld):
        agree(NAME, lambda module: restored(getattr(module, codec)(width, 3, 0), x), 2e-3)


@case()
def quantize_keys_and_values():
    k, v = randoms((1, 2, 1, 96), (1, 2, 1, 96), dtype=mx.float32)

    def run(module):
        cache = module.TurboQuantKVCache(4)
        cache.update_and_fetch(k, v)
        return cache.dequantize()

    agree(NAME, run, 2e-3)


@case(
    ("_TurboQuantMSECodec", 2),
    ("_TurboQuantMSECodec", 2, "_mse_score_tiled_kernel"),
    ("_TurboQuantProdCodec", 1),
    ("_TurboQuantProdCodec", 2),
    ("_TurboQuantPolarProdCodec", 2),
    ("_TurboQuantPolarProdCodec", 2, "_polar_turbo_score_repeat_kernel"),
)
def scores(kind, repeats, *withheld):
    q, k = randoms((1, 1, repeats, 1, 64), (1, 1, 5, 64), dtype=mx.float32)

    def run(module):
        codec = getattr(module, kind)(64, 4, 0)
        return codec.score(q, codec.quantize(k))

    with without(*withheld):
        agree(NAME, run, 2e-3)


@case(("weighted_sum", 1), ("weighted_sum", 2), ("weighted_sum_from_scores", 2), ("weighted_sum_stats_from_scores", 2))
def values(method, repeats):
    weights, v = randoms((1, 1, repeats, 1, 5), (1, 1, 5, 32), dtype=mx.float32)

    def run(module):
        codec = module._TurboQuantMSECodec(32, 4, 0)
        return getattr(codec, method)(weights, codec.quantize(v))

    agree(NAME, run, 2e-3)


@case(
    ("decode_attention", "mse", 4, 40),
    ("decode_attention", "mse", 4, 2100),
    ("decode_attention", "prod", 4, 40),
    ("prefill_attention", "prod", 4, 40),
    ("_compiled_integer_decode_attention", "prod", 4, 40),
    ("_compiled_integer_decode_attention", "prod", 4, 40, "_fully_fused_decode_kernel"),
    ("_compiled_split_decode_attention", "prod", 3.5, 40),
)
def attention(method, mode, bits, keys, *withheld, heads=1, width=96):
    queries = 2 if method == "prefill_attention" else 1
    q, k, v = randoms((1, 2 * heads, queries, width), *[(1, heads, keys, width)] * 2, dtype=mx.float32)
    module = mac(NAME)
    cache = module.TurboQuantKVCache(bits)
    cache.key_codec, cache.value_codec = module._build_codec(k, bits, mode, 0), module._build_codec(v, bits, "mse", 1)
    states = cache.key_codec.quantize(k), cache.value_codec.quantize(v)
    grouped = q.reshape(1, heads, 2, queries, width)
    k, v = cache.key_codec.dequantize(states[0]), cache.value_codec.dequantize(states[1])
    with without(*withheld):
        if method.startswith("_"):
            got = getattr(cache, method)(grouped * SCALE, *states)
        else:
            got = getattr(cache, method)(q, *states, scale=SCALE)
    assert_close(got.reshape(grouped.shape), attend(grouped, k[:, :, None], v[:, :, None]), 2e-3)


@case()
def attention_of_many_wide_heads():
    attention("_compiled_integer_decode_attention", "prod", 4, 2, "_fully_fused_decode_kernel", heads=64, width=240)
