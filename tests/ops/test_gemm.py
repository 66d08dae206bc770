"""The Hopper GEMM against float64, with each kind of tile."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from oracle import DTYPES, FORMATS, assert_accurate, exact, normal, rounded, weights

from backend_cuda.ops.formats import DENSE, Format
from backend_cuda.ops.gemm import Epilogue, Gemm, Tiling
from backend_cuda.ops.gemm_routing import Routing
from backend_cuda.ops.product import HiLoSplit
from backend_cuda.runtime import device

SWIGLU_WITH_BIAS = Epilogue(
    ("const float* __restrict__ bias",), "return first * sigmoid(first) * (second + bias[expert * 1024 + column]);"
)


@pytest.fixture
def hopper(kernels):
    if not device.target().hopper:
        pytest.skip("the GEMM needs Hopper")
    return device.target()


def describe(name, dtype, k, widths, **options):
    mode, group, bits = FORMATS[name]
    return Gemm(Format(mode, group, bits, dtype if mode == "affine" else mx.uint8), dtype, k, widths, **options)


def interleaved(rows):
    return rows.reshape(-1, 4, 2, 2, 4).transpose(0, 2, 4, 1, 3).reshape(rows.shape)


def check(gpu, name, gemm, tokens, max_tokens, tiling=None, routes=None):
    """Rows past the count hold NaN, and routes past it are out of range."""
    assert gemm.supports(gpu)
    bound = gemm.bind(max_tokens, gpu)
    bound = replace(bound, tiling=tiling or bound.tiling)
    rng, rows, stack = np.random.default_rng(0), tokens * gemm.per_token, max(gemm.experts, 1)
    matrices = [weights((stack, width, gemm.k), name, gemm.dtype, seed) for seed, width in enumerate(gemm.widths)]
    values = exact(normal((bound.max_rows // gemm.x_repeats, gemm.k), gemm.dtype))
    values[rows // gemm.x_repeats :] = np.nan
    routes = rng.integers(0, stack, rows) if routes is None else routes
    integers, bias = mx.array([tokens], mx.int32), rng.normal(size=(stack, 1024)).astype(np.float32)

    padded = np.concatenate([routes, np.full(bound.max_rows - rows, -7)]).astype(np.int32)
    tables = bound.routing(mx.array(padded), integers) if gemm.experts else ()
    packed = [array for matrix in matrices for array in matrix.packed]
    stored = interleaved(values) if gemm.interleaved_x else values
    x, extras = rounded(stored, gemm.dtype), [mx.array(bias)] if gemm.epilogue else []
    if gemm.x_parts > 1:
        x, x_scales = HiLoSplit.for_gemm(gemm, 1)(x, integers, bound.max_rows, gpu)
        extras.append(x_scales)
    out = bound(x, packed, integers, tables, extras)

    x, routes = values.repeat(gemm.x_repeats, 0)[:rows], np.minimum(routes, stack - 1)
    products = [np.empty((rows, width)) for width in gemm.widths]
    for product, matrix in zip(products, matrices, strict=True):
        for expert in np.unique(routes):
            product[routes == expert] = x[routes == expert] @ exact(rounded(matrix.dense[expert], gemm.dtype)).T
    expected = np.concatenate(products, -1)
    if gemm.epilogue:
        first, second = products
        expected = first / (1 + np.exp(-first)) * (second + bias[routes, : gemm.out_width])
    if gemm.interleaved_out:
        expected = interleaved(expected)
    if bound.splits > 1:
        assert out.shape == (bound.splits, bound.max_rows, gemm.out_width)
        out = rounded(exact(out)[:, :rows].sum(0), mx.float32)
    assert_accurate(out[:rows], expected, mx.float32 if bound.splits > 1 else gemm.dtype)


def test_matrices_side_by_side(hopper):
    gemm = describe("4bit-g64", mx.bfloat16, 704, (260, 32, 4, 64))
    check(hopper, "4bit-g64", gemm, 70, 128, Tiling(64, 256))


def test_split_k_with_odd_widths(hopper):
    gemm = describe("8bit-g32", mx.float16, 640, (130, 1), may_split=True)
    check(hopper, "8bit-g32", gemm, 9, 16, Tiling(16, 128, splits=3))


@pytest.mark.parametrize(
    ("name", "tokens", "tiling"),
    [
        ("4bit-g64", 40, Tiling(32, 128, depth=64)),
        *(pytest.param(name, 700, None, marks=pytest.mark.gpu) for name in ("4bit-g64", "4bit-g128", "8bit-g64")),
    ],
)
def test_float32(hopper, name, tokens, tiling):
    gemm = describe(name, mx.float32, 640, (132, 132), epilogue=SWIGLU_WITH_BIAS)
    check(hopper, name, gemm, tokens, 1 << tokens.bit_length(), tiling)


def test_experts_with_an_epilogue(hopper):
    gemm = describe("mxfp4", mx.bfloat16, 576, (132, 132), experts=5, per_token=2, x_repeats=2)
    routes = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 9], [135, 1, 100, 4]))
    check(hopper, "mxfp4", replace(gemm, epilogue=SWIGLU_WITH_BIAS), 120, 128, Tiling(128, 256), routes)


@pytest.mark.parametrize(
    ("name", "dtype", "tiling"),
    [
        ("4bit-g64", mx.bfloat16, Tiling(16, 256, depth=256)),
        ("mxfp4", mx.bfloat16, Tiling(32, 128)),
        ("4bit-g32", mx.float16, Tiling(16, 128, depth=256)),
        *(
            pytest.param(name, dtype, tiling, marks=pytest.mark.gpu)
            for name, dtype in (("4bit-g128", mx.bfloat16), ("nvfp4", mx.float16), ("nvfp4", mx.bfloat16))
            for tiling in (Tiling(64, 256, depth=256), Tiling(128, 256), Tiling(128, 128))
        ),
    ],
)
def test_interleaved_columns(hopper, name, dtype, tiling):
    k = 640 if name == "4bit-g128" else 576
    gemm = describe(name, dtype, k, (192, 192), experts=3, interleaved_x=True, interleaved_out=True)
    check(hopper, name, replace(gemm, epilogue=SWIGLU_WITH_BIAS), 40, 64, tiling)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "k", "tiling"),
    [
        (mx.bfloat16, mx.bfloat16, 200, Tiling(32, 256, 2, 64)),
        (mx.float32, mx.float32, 200, Tiling(32, 128, 1, 64)),
        *(
            pytest.param(dtype, weight_dtype, k, None, marks=pytest.mark.gpu)
            for dtype, weight_dtype in [
                (mx.float16,) * 2,
                (mx.bfloat16,) * 2,
                *((mx.float32, each) for each in DTYPES.values()),
            ]
            for k in (768, 4304)
        ),
    ],
)
def test_unquantized_weights(hopper, dtype, weight_dtype, k, tiling):
    """In float32, rows of x and of the weights lie far outside the range of float16."""
    tokens, widths = (37, (132, 8)) if tiling else (1500, (1152, 2052))
    gemm = Gemm(DENSE, dtype, k, widths, may_split=True, weight_dtype=weight_dtype)
    bound, integers = gemm.bind(1 << tokens.bit_length(), hopper), mx.array([tokens], mx.int32)
    bound = replace(bound, tiling=tiling or bound.tiling)

    def sizes(rows, is_scaled):
        return 2.0 ** (np.arange(rows)[:, None] % 7 * 10 - 30) if is_scaled else np.ones((rows, 1))

    def split(x):
        return HiLoSplit(x.dtype, 2, k)(x, integers, len(x), hopper)

    x_sizes, w_sizes = sizes(tokens, gemm.x_parts > 1), [sizes(width, gemm.scales_weights) for width in widths]
    x = rounded(exact(normal((tokens, k), dtype)) * x_sizes, dtype)
    matrices = [rounded(exact(normal((len(own), k), weight_dtype, 1)) * own, weight_dtype) for own in w_sizes]
    packed = [each for w in matrices for each in ((w, split(w)[1]) if gemm.scales_weights else (w,))]
    parts, *extras = split(x) if gemm.x_parts > 1 else [x]
    out = exact(bound(parts, packed, integers, (), extras)).reshape(bound.splits, -1, sum(widths))[:, :tokens].sum(0)
    units = x_sizes * np.concatenate(w_sizes).T
    expected = exact(x) @ np.concatenate(list(map(exact, matrices))).T / units
    tolerance = {mx.float32: 1e-6, mx.float16: 1e-3, mx.bfloat16: 8e-3}[dtype]
    np.testing.assert_allclose(out / units, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (3, 70), (700, 70), (1100, 2)])
def test_routing_lists_each_row_once(kernels, tokens, experts):
    routing = Routing(experts, max_rows=2200, per_token=2, limit=128, step=32, gpu=device.target())
    routes = np.random.default_rng(0).integers(0, experts, routing.max_rows)
    [table] = routing(mx.array(routes, mx.uint32), mx.array([tokens], mx.int32))
    groups, lists = np.split(np.array(table), [2 * routing.max_groups])
    matrices, sizes = groups.reshape(-1, 2).T
    rows = np.concatenate([listed[:size] for listed, size in zip(lists.reshape(-1, 128), sizes, strict=True)])
    assert sorted(rows) == list(range(2 * tokens))
    np.testing.assert_array_equal(routes[rows], matrices.repeat(sizes))
    fewest_groups = np.ceil(np.bincount(routes[: 2 * tokens], minlength=1) / 128).sum()
    assert sizes[: int(fewest_groups)].all() and np.count_nonzero(sizes) == fewest_groups < len(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(hopper, name, dtype):
    gemm = describe(name, DTYPES[dtype], 1152, (520,), experts=3)
    if not gemm.format.may_round_to(gemm.dtype):
        assert not gemm.supports(hopper)
        return
    check(hopper, name, gemm, 333, 512)
