"""Programs that no model has, as one generated kernel."""

import mlx.core as mx
import numpy as np
import oracle
import pytest
from megakernel_check import assert_matches
from mlx_lm.models import gpt_oss

from backend_cuda.compiler.frontend.trace import trace

WIDTHS = (64, 128, 192, 320)


def random_function(seed, rows):
    """Return a function of one matrix. Each op reads any earlier values, and keeps them near 1 in size."""

    def function(arrays, integers):
        rng = np.random.default_rng(seed)

        def pick(options):
            return options[rng.integers(len(options))]

        def fitted(y, x):
            return mx.tile(y, (1, -(-x.shape[1] // y.shape[1])))[:, : x.shape[1]]

        def weights(*shape):
            return oracle.weights(shape, pick(["4bit-g64", "8bit-g32", "3bit-g64", "mxfp4"]), seed=rng.integers(99))

        def product(x, y):
            w = weights(pick(WIDTHS), x.shape[1])
            return mx.quantized_matmul(x, *w.packed, **w.keywords) / 4

        def routed(x, y):
            w, chosen = weights(5, pick(WIDTHS), x.shape[1]), mx.argpartition(y[:, :5], 2)[:, -2:]
            out = mx.gather_qmm(x[:, None, None], *w.packed, rhs_indices=chosen, **w.keywords).squeeze(2)
            return (out * mx.softmax(mx.take_along_axis(y, chosen, -1), -1)[..., None]).sum(1) / 4

        def rotated(x, y):
            options = {"traditional": pick([True, False]), "base": 1e3, "scale": 1.0, "offset": integers[0]}
            return mx.fast.rope(x.reshape(rows, -1, 1, 32), 16, **options).reshape(x.shape)

        ops = [
            product,
            routed,
            rotated,
            lambda x, y: x * mx.sigmoid(fitted(y, x)),
            lambda x, y: mx.tanh(x) + y.mean(-1, keepdims=True),
            lambda x, y: mx.maximum(x, y.max(0, keepdims=True)[:, :1]),
            lambda x, y: mx.fast.rms_norm(x.reshape(rows, -1, 64), y[0, :64], 1e-3).reshape(x.shape),
            lambda x, y: mx.softmax(x, -1) * 32,
            lambda x, y: x.reshape(rows, 4, -1).swapaxes(1, 2).reshape(x.shape)[::-1],
            lambda x, y: mx.concatenate([x[:, :23], y[:, -41:]], 1),
            lambda x, y: mx.sort(x, -1) - fitted(y, x),
            lambda x, y: x @ oracle.normal((pick(WIDTHS), x.shape[1]), mx.float32).T / 12,
        ]
        values = list(arrays)
        for _ in range(12):
            values.append(pick(ops)(pick(values[-3:]), pick(values)))
        return values[-4:]

    return function


@pytest.mark.parametrize("seed", range(4))
def test_random_graph(kernels, seed):
    seed += 100 * len(kernels)  # Each way of running kernels gets its own graphs.
    rows = (1, 2, 5)[seed % 3]
    x = oracle.normal((rows, 128), mx.float32)
    assert_matches(trace(random_function(seed, rows), [x], 1), [x], [7], 1e-3)


def test_the_ends_of_a_sort_break_ties_stably(kernels):
    x = mx.round(oracle.normal((9, 200), mx.float32))
    x[3, 7], x[4] = mx.nan, -mx.inf
    outputs = trace(lambda arrays, _: [mx.argsort(arrays[0])[:, part] for part in (slice(-8, None), slice(1, 5))], [x])
    assert assert_matches(outputs, [x]).assembly.source.count("argsort_ends<") == 2


def test_clamped_experts_give_their_known_answer(kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 1}
    experts = gpt_oss.MLPBlock(gpt_oss.ModelArgs(**sizes)).experts
    for name in ("gate_proj", "up_proj", "down_proj"):
        layer = experts[name] = experts[name].to_quantized(32, 4, "mxfp4")
        layer.weight, layer.scales = mx.full((1, 32, 4), 0x11111111, mx.uint32), mx.full((1, 32, 1), 127, mx.uint8)
    experts.set_dtype(mx.bfloat16)
    mx.eval(experts.eval().parameters())
    inputs = [mx.ones((1, 1, 32), mx.bfloat16), mx.zeros((1, 1, 1), mx.uint32)]
    runner = assert_matches(trace(lambda arrays, _: [experts(*arrays).sum(-2)], inputs), inputs, tolerance=1e-2)
    assert runner(inputs, [])[0].tolist() == [[[896] * 32]]
