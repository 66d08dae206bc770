"""``mx.export_function`` writes MLX's own ops, and ``mx.import_function`` runs them on ours."""

import threading
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny_models
from oracle import assert_accurate, exact, normal, weights

import backend_cuda
from backend_cuda.ops.primitives import RULES

pytestmark = pytest.mark.usefixtures("uncompiled")
F32 = mx.float32


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "function.mlxfn")


def ours_ran():
    stats = backend_cuda.stats()
    backend_cuda.reset_stats()
    return bool(stats["kernels"] or stats["reference"])


def primitives(function, *arrays):
    records = []
    mx.export_function(records.append, function, *arrays)
    return [each["name"] for each in records if each["type"] == "primitive"]


@pytest.mark.parametrize("shapeless", [False, True])
def test_quantized_layers(backend, path, shapeless):
    model = nn.Sequential(nn.QuantizedLinear(128, 64), nn.ReLU(), nn.QuantizedLinear(64, 32, mode="mxfp4"))
    assert "Quantize" in primitives(model, normal((3, 128)))  # The weights are still lazy.
    mx.eval(model.parameters())
    mx.export_function(path, model, normal((3, 128)), shapeless=shapeless, metadata="two layers")
    assert not ours_ran()
    imported, metadata = mx.import_function(path, return_metadata=True)
    for rows in (3, 70)[: 1 + shapeless]:
        [out] = imported(x := normal((rows, 128)))
        assert ours_ran() and metadata == "two layers"
        assert mx.array_equal(out, model(x)) and ours_ran()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss", "mamba2"])
def test_a_model_gives_stock_mlxs_file_and_our_results(backend, path, name):
    model, tokens = tiny_models.build(name), tiny_models.tokens(2, 5)
    listed = primitives(model, tokens)
    mx.export_function(path, model, tokens)
    assert not ours_ran()
    [out] = mx.import_function(path)(tokens)
    assert ours_ran()
    expected = exact(model(tokens))
    assert np.linalg.norm(exact(out) - expected) < 1e-4 * np.linalg.norm(expected)
    backend_cuda.deactivate()
    assert listed == primitives(model, tokens)


def test_an_exporter_with_several_signatures(backend, path):
    w, x, y = weights((32, 64), dtype=F32), normal((2, 64), F32), normal((2, 64), F32, 2)
    with mx.exporter(path, fun=lambda x, y=1, z=0: mx.quantized_matmul(x * y - z, *w.packed)) as exporter:
        exporter(x)
        exporter(x, z=y, y=x)
    imported, both = mx.import_function(path), (exact(x) ** 2 - exact(y)) @ w.dense.T
    assert_accurate(imported([x])[0], exact(x) @ w.dense.T)
    for [out] in (imported(x, y=x, z=y), imported(x, z=y, y=x), imported((x,), {"z": y, "y": x})):
        assert_accurate(out, both)
    assert_accurate(mx.grad(lambda x: imported(x)[0].sum())(x), np.ones((2, 32)) @ w.dense)
    with pytest.raises(ValueError, match="No imported function found"):
        imported(x, y)


def test_other_threads_keep_our_ops_during_an_export(backend):
    w, x = weights((32, 64)), normal((2, 64))

    def function(y):
        (thread := threading.Thread(target=mx.quantized_matmul, args=(x, *w.packed))).start()
        thread.join()
        return mx.quantized_matmul(y, *w.packed)

    assert primitives(function, x) == ["QuantizedMatmul"] and ours_ran()


def test_a_metal_kernel_is_exported_as_metal(gpu):
    kernel = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    launch = {"output_shapes": [(1,)], "output_dtypes": [F32], "grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
    assert primitives(lambda x: kernel(inputs=[x], **launch), mx.ones(1)) == ["CustomKernel"] and not ours_ran()


UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfinv exp expm1 floor log log2 log10
    log1p logical_not negative round rsqrt sigmoid sign sin sinh sqrt square tan tanh"""
BINARY = """add arctan2 divide equal greater greater_equal less less_equal logaddexp logical_and logical_or maximum
    minimum multiply not_equal power remainder subtract"""
ALONG = "all any argmax argmin argsort cummax cummin cumprod cumsum logsumexp max mean min prod softmax sort sum"


def everything(x, indices):
    """x: [2, 4, 64], indices: [2, 4, 1]."""
    y, whole, written, heads = x * x, indices + 3, x + 1, x[None]
    written[:, 1:3, ::2] = y[:, :2, :32]
    masked = x + 2
    masked[x > 0] = y.flatten()
    packed, rope = mx.quantize(y), {"traditional": True, "scale": 0.5, "offset": 3}
    attend = mx.fast.scaled_dot_product_attention
    half, on_gpu = heads.astype(mx.bfloat16), mx.default_device() == mx.gpu
    stack = half[0] if on_gpu else x
    return [
        *(getattr(mx, name)(x) for name in UNARY.split()),
        *(getattr(mx, name)(x, y) for name in BINARY.split()),
        *(getattr(mx, name)(x, axis=-1) for name in ALONG.split()),
        *(whole & 5, whole | 4, whole ^ 6, whole << 1, whole >> 1, written, x.view(mx.int16), mx.full((2, 3), 1.5)),
        *mx.split(x, [5, 9], axis=2),
        *(mx.partition(x, 2, 1)[:, 2], mx.argpartition(x, 2, 1)[:, 2], mx.cumsum(x, 1, reverse=True, inclusive=False)),
        *(x.flatten(1), mx.unflatten(x, 2, (8, 8)), x.reshape(8, 64), indices.squeeze(2), mx.concatenate([x, y], 1)),
        *(mx.pad(x, [(0, 1), (2, 0), (0, 0)], constant_values=2), mx.where(x > 0, x, y), mx.arange(1, 9, 3)),
        *(mx.take(x, indices, 1), x[indices % 2, indices], mx.take_along_axis(x, indices, 2)),
        *(
            mx.put_along_axis(x, indices, y[..., :1], 2),
            x @ y.swapaxes(1, 2),
            mx.addmm(x[0, :, :4], x[0], y[0].T, 2, 3),
        ),
        mx.conv1d(x, y.reshape(4, 2, 64), stride=2, padding=1),
        mx.gather_mm(stack, stack.swapaxes(1, 2), rhs_indices=mx.array([1, 0])),
        *(mx.fast.rms_norm(x, weight, 0.1) for weight in (None, y[0, 0])),
        *(mx.fast.layer_norm(x, weight, bias, 0.1) for weight, bias in ((None, y[0, 0]), (y[0, 1], None))),
        *(
            mx.fast.rope(heads, 32, base=100.0, **rope),
            mx.fast.rope(heads, 64, base=None, freqs=1 + y[0, 0, :32], **rope),
        ),
        *(attend(half, half, half, scale=0.1, mask=mask) for mask in (None, "causal", half[..., :4])),
        attend(heads[:, :, :1], heads, heads, scale=0.1, sinks=x[:, 0, 0]),
        *(mx.fft.irfft(mx.conj(mx.fft.rfft(x))), mx.fft.fft(x).real, mx.fft.fft(x).imag, mx.hadamard_transform(x)),
        *(*mx.divmod(whole, 2), mx.as_strided(x, (3, 5), (7, 2), 4), mx.searchsorted(mx.arange(3.0), x)),
        *(mx.slice(x, indices[0, 0], [2], [2, 3, 5]), mx.slice_update(x, y[:, :1], indices[0, 0], [1])),
        *(x.at[:, indices[0, :, 0]].maximum(y[:, :1]), masked),
        *packed,
        mx.dequantize(*packed),
        mx.dequantize(*mx.quantize(x, mode="mxfp4"), mode="mxfp4") if on_gpu else x,
        mx.quantized_matmul(x[..., :4], *packed, transpose=False),
        mx.gather_qmm(x, *packed, rhs_indices=mx.array([1, 0])),
    ]


def test_every_primitive_is_built_again(backend, path):
    arrays = normal((2, 4, 64), F32), mx.array(np.random.default_rng(0).integers(0, 4, (2, 4, 1)), mx.int32)
    listed = set(primitives(everything, *arrays))
    only_on_a_gpu = {"RMSNorm", "LayerNorm", "RoPE", "ScaledDotProductAttention"}
    assert RULES.keys() - listed <= {
        "BroadcastAxes",
        "NumberOfElements",
        "StopGradient",
        *(() if backend == "gpu" else only_on_a_gpu),
    }
    mx.export_function(path, everything, *arrays)
    outputs = mx.import_function(path)(*arrays)
    assert ours_ran()
    for i, (out, expected) in enumerate(zip(outputs, everything(*arrays), strict=True)):
        tolerance = 2e-2 if out.dtype == mx.bfloat16 else 1e-5
        assert out.dtype == expected.dtype, i
        np.testing.assert_allclose(exact(out), exact(expected), tolerance, tolerance, err_msg=str(i))


def test_reading_a_graph_runs_none_of_mlxs_kernels(cpu, path):
    """On CUDA they take long to compile, or fail. Here one fails: the CPU has no ``gather_mm`` in half precision."""
    w, x = normal((2, 8, 8)), normal((2, 1, 8))
    mx.export_function(path, lambda x: mx.gather_mm(x, w, rhs_indices=mx.array([1, 0])), x)
    with mock.patch.object(mx, "gather_mm", lambda a, b, lhs, rhs: a[lhs] @ b[rhs]):
        assert_accurate(mx.import_function(path)(x)[0], exact(x) @ exact(w)[::-1])


def test_a_shapeless_mean(backend, path):
    w, x = weights((32, 64), dtype=F32), normal((5, 64), F32)
    mx.export_function(path, lambda x: mx.quantized_matmul(x - x.mean(0), *w.packed), x[:2], shapeless=True)
    assert_accurate(mx.import_function(path)(x)[0], (exact(x) - exact(x).mean(0)) @ w.dense.T)
    assert ours_ran()


@pytest.mark.parametrize("rest", [lambda y: y[:, ::-1], lambda y: y + mx.random.uniform(key=mx.random.key(0))])
def test_a_graph_that_cannot_be_built_again_stays_as_it_is(cpu, path, rest):
    w, x = weights((32, 64), dtype=F32), normal((2, 64), F32)
    mx.export_function(path, lambda x: rest(mx.quantized_matmul(x, *w.packed)), x)
    np.testing.assert_allclose(
        exact(mx.import_function(path)(x)[0]), exact(rest(mx.array(exact(x) @ w.dense.T, F32))), 0, 2e-2
    )
