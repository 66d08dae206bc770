"""Traced functions against MLX itself."""

import threading

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal, weights

from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import MAPS, Unsupported, walk
from backend_cuda.ops import gated_delta
from backend_cuda.runtime.tracing import transforming

pytestmark = pytest.mark.usefixtures("cpu")


def values(*shape, seed=1):
    return normal(shape, mx.float32, seed)


def assigned(x, index, value):
    x = mx.array(x)
    x[index] = value
    return x


def product(x, shape, op="quantized_matmul", format="4bit-g64", **options):
    w = PACKED[shape, format]
    return getattr(mx, op)(x, *w.packed, **options, **w.keywords)


def delta(x, i, masked, per_channel):
    q, v = x[:, None, :2, :8], x[:, None, :, 8:12]
    g = mx.sigmoid(x[:, None, :, 16:24] if per_channel else x[:, None, :, 0])
    return gated_delta.gated_delta(q, -q, v, g, mx.sigmoid(v[..., 1]), STATE, i[:, :1] > 1 if masked else None)


def attention(x, **options):
    keys = x.reshape(2, 2, 8, 16)
    return mx.fast.scaled_dot_product_attention(x[:, :, None, :16], keys, keys[..., :8], scale=0.3, **options)


def rope(x, dims=64, **options):
    return mx.fast.rope(x, dims, **{"traditional": False, "base": 100.0, "scale": 1.0, "offset": 3, **options})


@mx.custom_function
def with_own_gradient(x, power):
    return x**power


with_own_gradient.vjp(lambda _primals, cotangent, _output: cotangent)

ROW, MATRIX, STACK, TAPS, STATE = values(64), values(5, 64), values(4, 5, 64), values(64, 3, 1), values(2, 4, 4, 8)
PACKED = {
    (shape, format): weights(shape, format, mx.float32)
    for shape in [(32, 64), (64, 64), (4, 32, 64), (4, 64, 64), (2, 2, 32, 64)]
    for format in ["4bit-g64", "mxfp4"]
}
CASES = {
    "maps": lambda x, i: [mx.erf(x) * mx.tanh(x) - mx.sigmoid(x) / 3, mx.logaddexp(x, 0), mx.clip(x, -1, 1) ** 2],
    "roots": lambda x, i: [f(mx.abs(x)) for f in (mx.sqrt, mx.rsqrt, mx.log, mx.log2, mx.log10, mx.log1p)],
    "angles": lambda x, i: [f(mx.tanh(x)) for f in (mx.tan, mx.sinh, mx.cosh, mx.arcsin, mx.arccos, mx.arctanh)],
    "nans": lambda x, i: [mx.array_equal(mx.log(x), mx.log(y), equal_nan=True) for y in (x, -x)],
    "integers": lambda x, i: [i // 2, (i - 2) // 2, i % 3, i << 1, i >> 1, i & 1, i | 4, i ^ 3, (i > 0) & ~(i == 2)],
    "arange": lambda x, i: [mx.arange(9, 0, -2), mx.arange(0.5, 3, 0.25), mx.arange(4, dtype=mx.uint32) + i[0, 0]],
    "layout": lambda x, i: [x.T, x.swapaxes(0, 1).reshape(4, -1), mx.tile(x, (1, 2, 1)), mx.repeat(x, 2, 1)],
    "slices": lambda x, i: [x[1, ::-1, 3:40:5], x[..., ::-3], *mx.split(x, [3, 9], -1), mx.roll(x, 3, -1)],
    "pad": lambda x, i: [mx.pad(x, [(0, 0), (2, 0), (1, 3)], constant_values=2), mx.stack([x, mx.ones_like(x)])],
    "update": lambda x, i: [assigned(x, np.s_[1:, 1:3, 4:30:3], 7), x.at[:, 1].add(ROW), assigned(x, 0, ROW)],
    "dynamic": lambda x, i: [mx.slice(x, i[0, :1], [2], [2, 3, 5]), mx.slice_update(x, x[:, :1], i[0, :1], [1])],
    "gather": lambda x, i: [MATRIX[i], x[:, i - 2], x[i % 2, i - 3], x[i % 2, :, i], mx.take(x, i, 2), x[:, i, 2:9]],
    "along": lambda x, i: [
        mx.take_along_axis(x, i[..., None], 1),
        mx.put_along_axis(x, i[..., None], mx.array(5.0), 1),
    ],
    "scatter": lambda x, i: [assigned(x, np.s_[:, i[0]], 1), x.at[i % 2, i].add(ROW), assigned(x, np.s_[..., i], 0)],
    "reduce": lambda x, i: [x.sum((0, 2)), x.max(1), x.min(), x.mean(-1), x.var(0), x[..., :3].prod(-1)],
    "truth": lambda x, i: [(x > 2).any(-1), (x > -2).all((1, 2)), (x > 0).sum(1)],
    "scan": lambda x, i: [mx.cumsum(x, 1), mx.cumsum(i, 1, reverse=True, inclusive=False)],
    "softmax": lambda x, i: [mx.softmax(x, -1), mx.softmax(x, 1), mx.logsumexp(x, -1), mx.logsumexp(x - mx.inf, -1)],
    "sort": lambda x, i: [
        mx.argsort(x, 1),
        mx.sort(x),
        mx.sort(mx.topk(x, 3)),
        mx.sort(mx.argpartition(x, 3)[..., :3]),
    ],
    "argmax": lambda x, i: [x.argmax(-1), x.argmin(1), (i > 0).argmax(1), x.argmax()],
    "matmul": lambda x, i: [x @ MATRIX.T, x[:, :, None] @ STACK.swapaxes(1, 2), x @ ROW, x @ x.swapaxes(1, 2)],
    "addmm": lambda x, i: [mx.addmm(ROW[:5], x, MATRIX.T, 2, 0.5), mx.einsum("bhk,hnk->bnh", x, STACK)],
    "gather_mm": lambda x, i: [mx.gather_mm(x[:, None], STACK.swapaxes(1, 2), rhs_indices=i)],
    "conv": lambda x, i: [mx.conv1d(x, TAPS, groups=64), mx.conv1d(x, TAPS, 2, 3, 2, groups=64)],
    "norms": lambda x, i: [
        mx.fast.rms_norm(x, ROW, 1e-3),
        mx.fast.rms_norm(x, None, 1e-3),
        mx.fast.layer_norm(x, ROW, -ROW, 1e-3),
        mx.fast.layer_norm(x, None, None, 1e-3),
    ],
    "rope": lambda x, i: [
        rope(x),
        rope(x[:, :, None], 16, traditional=True, scale=0.5, offset=i[:, 0]),
        rope(x[:, None], 32, base=None, freqs=mx.exp(ROW[:16]), offset=i[0, 0]),
    ],
    "attention": lambda x, i: [
        attention(x, mask="causal"),
        attention(x, mask=mx.arange(8) >= i[:, :1, None, None], sinks=ROW[:4]),
        attention(x, mask=ROW[:8]),
    ],
    "qmm": lambda x, i: [
        product(x, (32, 64)),
        product(x[0, 0], (32, 64), format="mxfp4"),
        product(x, (64, 64), transpose=False),
        product(x[:, :, None], (4, 32, 64)),
        product(x[:, :, None], (4, 64, 64), transpose=False),
    ],
    "gather_qmm": lambda x, i: [
        product(x[:, None], (4, 32, 64), "gather_qmm", rhs_indices=i),
        product(x, (2, 2, 32, 64), "gather_qmm", "mxfp4", lhs_indices=i % 2, rhs_indices=i),
    ],
    "dequantize": lambda x, i: [mx.dequantize(*(each[i] for each in PACKED[(32, 64), "4bit-g64"].packed))],
    "delta": lambda x, i: [*delta(x, i, False, False), *delta(x, i, True, True)],
    "custom_function": lambda x, i: [with_own_gradient(x, power=2)],
    "transparent": lambda x, i: [mx.contiguous(x), mx.depends(x + 1, [i]), mx.compile(lambda a: mx.exp(a) + a)(x)],
}
ARRAYS = [values(2, 4, 64, seed=2), mx.array([[3, 0, 2], [1, 2, 0]])]


def traced(function):
    return trace(lambda arrays, _: function(*arrays), ARRAYS)


@pytest.mark.parametrize("name", CASES)
def test_matches_mlx(name):
    outputs = traced(CASES[name])
    for node, got, expected in zip(outputs, reference.build(outputs)(ARRAYS, []), CASES[name](*ARRAYS), strict=True):
        assert (node.shape, node.dtype) == (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(exact(got), exact(expected), rtol=1e-4, atol=1e-5)
    nodes = walk(outputs)
    assert "call" not in {node.op for node in nodes}
    for node, value in zip(nodes, reference.build(nodes)(ARRAYS, []), strict=True):
        assert (node.shape, node.dtype) == (value.shape, value.dtype), node
        if node.op == "map":
            assert node.attrs["name"] in MAPS
            assert {each.shape for each in node.inputs} == {node.shape}
            assert len({each.dtype for each in node.inputs[node.attrs["name"] == "where" :]}) == 1


def test_integers_are_read_at_each_run():
    run = reference.build(trace(lambda arrays, integers: [arrays[1] * integers[1] + integers[0]], ARRAYS, 2))
    for a, b in [(1, 2), (5, -3)]:
        assert mx.array_equal(run(ARRAYS, [a, b])[0], ARRAYS[1] * b + a)


def test_equal_nodes_merge_and_idle_ones_go():
    def function(x, _):
        deep = [mx.exp(mx.sin(mx.cos(mx.abs(mx.square(x * ROW))))) for _ in range(2)]
        return [(deep[0].reshape(8, 64).reshape(x.shape) + deep[1].T.T)[:, :, :] @ MATRIX.T]

    nodes = walk(traced(function))
    assert [node.op for node in nodes].count("map") == 7
    assert [node.op for node in nodes].count("weight") == 2
    assert not {"transpose", "slice"} & {node.op for node in nodes}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, i: [x + mx.random.normal(x.shape)], "RandomBits"),
        (lambda x, i: [mx.linalg.inv(x[0, :, :4], stream=mx.cpu)], "Inverse"),
        (lambda x, i: [x.astype(mx.float64, stream=mx.cpu)], "float64"),
        (lambda x, i: [x if x.sum() > 0 else -x], "reads a value"),
        (lambda x, i: [mx.array(np.array(x + 1))], "reads a value"),
        (lambda x, i: [mx.array(memoryview(x))], "tracing raised"),
        (lambda x, i: b"\x7fELF\xbe".decode(), "a precompiled kernel"),
        (lambda x, i: [x * product(ROW, (32, 64)).sum().item()], "reads a value"),
        (lambda x, i: [mx.quantized_matmul(x, *mx.quantize(x[0]))], "weights change"),
    ],
)
def test_refuses(function, reason):
    with pytest.raises(Unsupported, match=reason):
        traced(function)


def test_other_threads_keep_the_real_ops():
    def other():
        results.append(exact(mx.fast.rms_norm(product(ROW, (32, 64)), None, 1e-5)))

    def function(x, _):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return [x]

    results, before = [], (mx.fast.rope, mx.quantized_matmul, mx.array.shape)
    traced(function)
    other()
    np.testing.assert_array_equal(*results)
    assert (mx.fast.rope, mx.quantized_matmul, mx.array.shape) == before


@pytest.mark.parametrize("enabled", [True, False])
def test_leaves_compilation_as_it_was(enabled):
    calls = []
    function = mx.compile(lambda x: calls.append(x) or x)
    (mx.enable_compile if enabled else mx.disable_compile)()
    try:
        traced(lambda x, _: [x])
        function(ROW), function(ROW)
    finally:
        mx.enable_compile()
    assert len(calls) == (1 if enabled else 2)


@pytest.mark.parametrize("transform", [mx.compile, mx.grad, mx.vmap])
def test_knows_when_it_is_transformed(transform):
    seen = [transforming()]
    transform(lambda x: seen.append(transforming()) or x.sum())(ROW)
    assert [*seen, transforming()] == [False, True, False]
