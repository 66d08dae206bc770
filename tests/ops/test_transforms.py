"""The ops under MLX's function transforms, streams and threads, and their errors."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from oracle import assert_accurate, exact, normal, weights

import backend_cuda
from backend_cuda.runtime import launch, stock
from backend_cuda.runtime.probe import Gpu

F32 = mx.float32
RHS = np.array([[2, 0], [1, 1], [0, 2]])


@pytest.mark.parametrize("shapeless", [False, True])
def test_compile(backend, shapeless):
    w = weights((3, 64, 128))
    dense = mx.compile(lambda x: mx.quantized_matmul(x, *(each[0] for each in w.packed)), shapeless=shapeless)
    routed = mx.compile(lambda x, i: mx.gather_qmm(x, *w.packed, rhs_indices=i), shapeless=shapeless)
    for rows in (2, 5, 2, 70):
        x, rhs = normal((rows, 1, 128), seed=rows), np.arange(rows) % 3
        assert_accurate(dense(x), exact(x) @ w.dense[0].T)
        assert_accurate(routed(x, mx.array(rhs)), exact(x) @ w.matrices()[rhs])


def test_shapeless_functions_without_kernels_are_still_traced_once(cpu):
    traces = []
    double = mx.compile(lambda x: traces.append(1) or 2 * x, shapeless=True)
    assert [double(mx.ones(n)).sum().item() for n in (1, 2, 3)] == [2, 4, 6]
    assert len(traces) == 1


def test_a_repeated_launch_builds_its_node_once(cpu, monkeypatch):
    built = []

    def node(*, inputs, scalars, **_):
        built.append(scalars)
        return [inputs[0] + scalars[0]]

    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", node)
    monkeypatch.setattr(launch, "_compiled_nodes", launch._CompiledNodes())
    code = launch.Kernel("add", 'extern "C" __global__ void KERNEL() {}', Gpu(75, 1, 0))
    adders = [code.bound(((),), (F32,), (n,), repeated=True, blocks=(1,), threads=1) for n in (10, 20, 10)]
    assert [add([mx.array(float(i))])[0].item() for i, add in enumerate(2 * adders)] == [10, 21, 12, 13, 24, 15]
    assert built == [[10], [20]] and backend_cuda.stats()["kernels"] == {"add": 6}


def test_ops_are_lazy(backend):
    w, x = weights((4096, 64)), mx.broadcast_to(normal((64,)), (2**30, 64))
    assert mx.quantized_matmul(x, *w.packed).nbytes == 2**43


@pytest.mark.parametrize("wrap", [lambda f: f, mx.checkpoint, mx.compile], ids=["plain", "checkpoint", "compile"])
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("format", ["4bit-g64", "mxfp4"])
def test_gradient_of_the_input(backend, wrap, transpose, format):
    w, x, cotangent = weights((64, 64), format, F32), normal((2, 3, 64), F32), normal((2, 3, 64), F32, 2)
    product = wrap(lambda x: mx.quantized_matmul(x, *w.packed, transpose=transpose, **w.keywords))
    gradient = mx.grad(lambda x: (product(x) * cotangent).sum())(x)
    assert_accurate(gradient, exact(cotangent) @ w.matrices(not transpose))


@pytest.mark.parametrize("lhs", [None, np.array([[1], [1], [0]])])
def test_gradients_of_a_gather(backend, lhs):
    w, x, cotangent = weights((3, 32, 64), dtype=F32), normal((3, 1, 1, 64), F32), normal((3, 2, 1, 32), F32, 2)

    def loss(x, scales, biases):
        left = lhs if lhs is None else mx.array(lhs)
        return (mx.gather_qmm(x, w.packed[0], scales, biases, left, mx.array(RHS)) * cotangent).sum()

    dx, ds, db = mx.grad(loss, (0, 1, 2))(x, *w.packed[1:])
    rows = np.broadcast_to(np.arange(3)[:, None] if lhs is None else lhs, RHS.shape)
    expected_x, expected_w = np.zeros((3, 1, 64)), np.zeros_like(w.dense)
    np.add.at(expected_x, rows, exact(cotangent) @ w.dense[RHS])
    np.add.at(expected_w, RHS, exact(cotangent).swapaxes(-1, -2) @ exact(x)[:, 0][rows])
    codes = np.round((w.dense - exact(w.packed[2])) / exact(w.packed[1]))
    assert_accurate(dx, expected_x[:, None])
    assert_accurate(ds, (expected_w * codes).sum(-1, keepdims=True))
    assert_accurate(db, expected_w.sum(-1, keepdims=True))


@pytest.mark.parametrize("transpose", [True, False])
def test_gradients_of_scales_and_biases_match_stock(backend, transpose):
    (w, *rest), x = weights((128, 128), dtype=F32).packed, normal((5, 128), F32)

    def gradients(op, **stream):
        return mx.grad(lambda s, b: mx.square(op(x, w, s, b, transpose, **stream)).sum(), (0, 1))(*rest)

    with mx.stream(mx.cpu):
        expected = [exact(each) for each in gradients(stock.quantized_matmul, stream=mx.cpu)]
    for ours, theirs in zip(gradients(mx.quantized_matmul), expected, strict=True):
        assert_accurate(ours, theirs)


def test_gradient_passes_indices_that_depend_on_the_input(backend):
    w, x = weights((3, 32, 64), dtype=F32), normal((4, 1, 64), F32)

    def loss(x):
        return mx.gather_qmm(x, *w.packed, rhs_indices=mx.stop_gradient(x[:, 0, :3].argmax(-1))).sum()

    assert_accurate(mx.grad(loss)(x), w.dense[exact(x)[:, 0, :3].argmax(-1)].sum(1, keepdims=True))


def test_jvp(backend):
    w, x, tangent = weights((3, 32, 64), dtype=F32), normal((3, 1, 1, 64), F32), normal((3, 1, 1, 64), F32, 2)
    _, [out] = mx.jvp(lambda x: mx.gather_qmm(x, *w.packed, rhs_indices=mx.array(RHS)), [x], [tangent])
    assert_accurate(out, exact(tangent) @ w.matrices()[RHS])
    _, [out] = mx.jvp(
        lambda x, s, b: mx.quantized_matmul(x, w.packed[0], s, b), [x, *w.packed[1:]], [tangent, *w.packed[1:]]
    )
    assert_accurate(out, (exact(tangent) + exact(x)) @ w.matrices())


@pytest.mark.parametrize(
    ("format", "operand", "error"),
    [("4bit-g64", 0, RuntimeError), ("mxfp4", 0, RuntimeError), ("mxfp4", 1, ValueError)],
)
@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["plain", "compile"])
def test_packed_operands_have_no_gradient(backend, format, operand, error, wrap):
    w, x = weights((2, 32, 64), format, F32), normal((2, 1, 64), F32)

    def gradient(op, *operands, **options):
        return wrap(mx.grad(lambda *packed: op(*operands, *packed, **options, **w.keywords).sum(), operand))(*w.packed)

    for owner in (stock, mx):
        with pytest.raises(error, match="no gradient wrt"):
            gradient(owner.quantized_matmul, x)
        with pytest.raises(error, match="no gradient wrt"):
            gradient(owner.gather_qmm, x, rhs_indices=mx.array([1, 0]))
    if format == "mxfp4":
        with pytest.raises(ValueError, match="no gradient wrt"):
            gradient(mx.dequantize)


def test_weights_that_a_compiled_step_captures_need_no_gradient(backend):
    w, x = weights((32, 64), "mxfp4"), normal((3, 64), F32)
    state = list(w.packed)
    step = mx.compile(mx.grad(lambda x: mx.quantized_matmul(x, *state, **w.keywords).sum()), inputs=state)
    assert_accurate(step(x), np.ones((3, 32)) @ w.dense)


def test_dequantize_under_vmap_and_jvp(backend):
    w = weights((3, 8, 64), dtype=F32)
    assert_accurate(mx.vmap(mx.dequantize)(*w.packed), w.dense)
    _, [out] = mx.jvp(lambda s, b: mx.dequantize(w.packed[0], s, b), w.packed[1:], w.packed[1:])
    assert_accurate(out, w.dense)


def test_threads(backend):
    w = weights((64, 128))

    def work(seed):
        x = normal((seed, 128), seed=seed)
        assert_accurate(mx.quantized_matmul(x, *w.packed), exact(x) @ w.dense.T)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 17)))


def test_an_explicit_cpu_stream_goes_to_stock_mlx(backend):
    w, x = weights((64, 128), dtype=F32), normal((2, 128), F32)
    for stream in (mx.cpu, mx.Device(mx.cpu), mx.default_stream(mx.cpu)):
        assert_accurate(mx.quantized_matmul(x, *w.packed, stream=stream), exact(x) @ w.dense.T)
        assert_accurate(mx.dequantize(*w.packed, stream=stream), w.dense)
    assert not backend_cuda.stats()["kernels"] and not backend_cuda.stats()["reference"]


def test_an_explicit_gpu_stream_runs_the_kernel(gpu):
    w, x = weights((64, 128)), normal((2, 128))
    for stream in (mx.gpu, mx.new_stream(mx.gpu)):
        assert_accurate(mx.quantized_matmul(x, *w.packed, stream=stream), exact(x) @ w.dense.T)
    assert backend_cuda.stats()["kernels"]["gemv"] == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda op, x, w, s, b: op.quantized_matmul(x[:, :32], w, s, b),
        lambda op, x, w, s, b: op.quantized_matmul(x, w, s),
        lambda op, x, w, s, b: op.quantized_matmul(x, w.astype(mx.int32), s, b),
        lambda op, x, w, s, b: op.quantized_matmul(x, w, s, b, bits=8),
        lambda op, x, w, s, b: op.quantized_matmul(x, w, s, b, mode="int4"),
        lambda op, x, w, s, b: op.quantized_matmul(x, w, s, mode="mxfp4"),
        lambda op, x, w, s, b: op.gather_qmm(x, w, s, b, rhs_indices=mx.array([0.0])),
        lambda op, x, w, s, b: op.dequantize(w, s[:3], b[:3]),
    ],
)
def test_errors_are_mlxs_own(backend, call):
    operands = normal((2, 64)), *weights((8, 64)).packed
    with pytest.raises(ValueError) as theirs:
        call(stock, *operands)
    with pytest.raises(ValueError) as ours:
        call(mx, *operands)
    assert str(ours.value) == str(theirs.value)


def test_operands_that_would_be_read_out_of_bounds_are_refused(backend):
    x, (w, s, b) = normal((2, 64)), weights((8, 64)).packed
    with pytest.raises(ValueError, match="do not match"):
        mx.quantized_matmul(x, w, s[:2], b[:2])
    with pytest.raises(ValueError, match="empty stack"):
        mx.gather_qmm(x, w[None][:0], s[None][:0], b[None][:0], rhs_indices=mx.array([0]))
    with pytest.raises(TypeError):
        mx.quantized_matmul([1.0] * 64, w, s, b)
