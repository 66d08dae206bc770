"""Attention that a model spells by hand becomes the graph's op, with the same values."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from oracle import exact, normal

from backend_cuda.compiler.frontend import kv_axis, opaque_ops
from backend_cuda.compiler.frontend.token_axis import TOKENS
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import Op, walk
from backend_cuda.compiler.ir.verify import verify
from backend_cuda.compiler.passes.attention import RULES
from backend_cuda.compiler.passes.rewrite import rewrite

pytestmark = pytest.mark.usefixtures("cpu")

causal_mask = nn.MultiHeadAttention.create_additive_causal_mask


def rewritten(function, arrays, integers=0):
    outputs = rewrite(trace(lambda inputs, numbers: function(*inputs, *numbers), arrays, integers), RULES)
    verify(outputs)
    return outputs, [node for node in walk(outputs) if node.op == Op.ATTENTION]


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])


def weighted(logits, v):
    return mx.softmax(logits.astype(mx.float32), axis=-1).astype(v.dtype) @ v


def padding(x):
    """The second sequence is all padding."""
    return (x[:, :1, None, :, 0] > 0) & mx.array([True, False]).reshape(2, 1, 1, 1)


def whisper(q, k, v):
    return mx.softmax((q * 0.5) @ (k.transpose(0, 1, 3, 2) * 0.5), axis=-1, precise=True) @ v


def llama(q, k, v):
    def repeat(x):
        return mx.concatenate([mx.expand_dims(x[:, :2], 2)] * 2, axis=2).reshape(x.shape)

    logits = (q * 0.25) @ repeat(k).transpose(0, 1, 3, 2)
    logits += causal_mask(q.shape[2]).astype(q.dtype)
    return weighted(logits, repeat(v))


def groups_on_an_axis(q, k, v):
    return weighted(scores(mx.unflatten(q, 1, (2, 2)), k[:, :2, None]), v[:, :2, None])


def repeated_by_token(q, k, v):
    k, v = (mx.repeat(x[:, :2].swapaxes(1, 2), 2, axis=2).swapaxes(1, 2) for x in (k, v))
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25, mask=causal_mask(q.shape[2], q.dtype))


def masked(mask):
    return lambda q, k, v: weighted(scores(q, k) + mask(k).astype(q.dtype), v)


def filled(seen, fill):
    return lambda q, k, v: weighted(mx.where(seen(k), scores(q, k), fill), v)


def two_masks(q, k, v):
    return weighted(mx.where(mx.tri(6, dtype=mx.bool_), scores(q, k) + k[..., :6], -mx.inf), v)


CASES = {  # The function, and its attention's key heads and mask.
    "whisper": (whisper, 4, None),
    "llama": (llama, 2, "causal"),
    "groups on an axis": (groups_on_an_axis, 2, None),
    "repeated by token": (repeated_by_token, 2, "causal"),
    "tiled heads": (lambda q, k, v: whisper(q, *(mx.tile(x[:, :2], (1, 2, 1, 1)) for x in (k, v))), 4, None),
    "three axes": (lambda q, k, v: weighted(scores(q[0], k[0, :1]), v[0, :1]), 1, None),
    "bert": (masked(lambda k: (1.0 - padding(k)[:1]) * -10000.0), 4, "masked"),
    "bert with no mask": (masked(lambda k: (1.0 - mx.ones((2, 1, 1, 6))) * -10000.0), 4, None),
    "triu": (masked(lambda k: mx.triu(mx.full((6, 6), -mx.inf), 1)), 4, "causal"),
    "a later diagonal": (masked(lambda k: mx.triu(mx.full((6, 6), -mx.inf), 2)), 4, "masked"),
    "the other triangle": (masked(lambda k: causal_mask(6, k.dtype).T), 4, "masked"),
    "a small penalty": (masked(lambda k: mx.triu(mx.full((6, 6), -2.0), 1)), 4, "masked"),
    "tril": (filled(lambda k: mx.tril(mx.ones((6, 6))) != 0, -1e4), 4, "causal"),
    "padding": (filled(padding, -1e30), 4, "masked"),
    "two masks": (two_masks, 4, "masked"),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_spellings(case, dtype):
    function, key_heads, mask = CASES[case]
    arrays = list(normal((3, 2, 4, 6, 16), dtype))
    outputs, [attention] = rewritten(lambda *x: [function(*x)], arrays)
    assert not any(node.op == Op.MATMUL for node in walk(outputs))
    assert (attention.dtype, attention.inputs[1].shape[1]) == (dtype, key_heads)
    assert [name for name in ("causal", "masked") if attention.attrs[name]] == [mask] * bool(mask)
    [result], expected = reference.build(outputs)(arrays, []), function(*arrays)
    np.testing.assert_allclose(exact(result), exact(expected), atol=1e-5 if dtype == mx.float32 else 0.04)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: weighted(mx.tanh(scores(q, k)), v),
        lambda q, k, v: mx.softmax(scores(q, k), axis=-2) @ v,
        lambda q, k, v: weighted((scores(q, k) + k[..., :6]) * 2, v),
        filled(padding, -1e4),
    ],
)
def test_other_sums_are_left(function):
    assert not rewritten(lambda *x: [function(*x)], list(normal((3, 2, 4, 6, 16), mx.float32)))[1]


def test_a_wider_mask_keeps_its_precision_and_the_scores_stay():
    def function(q, k, v):
        logits = scores(q, k) + (1000 + mx.arange(6) / 4)
        return [weighted(logits, v), logits]

    arrays = list(normal((3, 2, 4, 6, 16), mx.bfloat16))
    outputs, [attention] = rewritten(function, arrays)
    assert attention.dtype == mx.float32
    for result, expected in zip(reference.build(outputs)(arrays, []), function(*arrays), strict=True):
        np.testing.assert_allclose(exact(result), exact(expected), atol=0.04)


def test_a_prompt_of_any_length():
    _, [attention] = rewritten(lambda *x: [llama(*x)], [mx.zeros((1, 4, TOKENS, 16))] * 3)
    assert attention.attrs == {"scale": 0.25, "causal": True, "masked": False, "sinks": False}


def test_a_step_reads_its_cache_directly():
    def step(q, row, keys, values, position, sequences):
        k, v = (
            mx.repeat(opaque_ops.cache_write(x, row, position, sequences, kv_axis.true_shape(x)[2]), 2, axis=1)
            for x in (keys, values)
        )
        return [whisper(q, k, v)]

    buffer = mx.zeros((1, 2, kv_axis.SIZES[0], 16))
    outputs, [attention] = rewritten(step, [mx.zeros((1, 4, 1, 16)), mx.zeros((1, 2, 1, 16)), buffer, buffer], 2)
    assert [node.op for node in attention.inputs[:3]] == [Op.INPUT, Op.CACHE_WRITE, Op.CACHE_WRITE]
    assert attention.attrs["scale"] == 0.25 and kv_axis.read_only_by_attention(outputs)
