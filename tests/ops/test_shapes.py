"""Shapes, views and indices, against float64."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import assert_accurate, exact, normal, weights

import backend_cuda
from backend_cuda.tuning import gemm as tuning


def check(x, w, transpose=True):
    out = mx.quantized_matmul(x, *w.packed, transpose=transpose, **w.keywords)
    assert_accurate(out, exact(x) @ w.matrices(transpose))


def check_gather(x, w, rhs=None, lhs=None, transpose=True, **options):
    def pick(stack, indices):
        return stack if indices is None else stack.reshape(-1, *stack.shape[-2:])[indices]

    lhs_indices, rhs_indices = (each if each is None else mx.array(each) for each in (lhs, rhs))
    out = mx.gather_qmm(
        x, *w.packed, lhs_indices=lhs_indices, rhs_indices=rhs_indices, transpose=transpose, **options, **w.keywords
    )
    assert_accurate(out, pick(exact(x), lhs) @ pick(w.matrices(transpose), rhs))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 64, 2304),
        (7, 17, 64),
        (9, 130, 320),
        (16, 33, 1088),
        (33, 31, 192),
        (20, 259, 192),
        (130, 132, 64),
        (300, 40, 128),
    ],
)
def test_sizes_off_the_tile(everywhere, m, n, k):
    check(normal((m, k)), weights((n, k)))


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("x_batch", "w_batch"),
    [
        ((), ()),
        ((2, 3), ()),
        ((3,), (3,)),
        ((1,), (3,)),
        ((2, 2, 3), (2, 2, 1)),
        ((2, 1, 2), (3, 1)),
        ((2, 3, 2), (2, 1, 2)),
    ],
)
@pytest.mark.parametrize("m", [1, 18])
def test_batches_broadcast(everywhere, transpose, x_batch, w_batch, m):
    check(normal((*x_batch, m, 64)), weights((*w_batch, 64, 64)), transpose)


@pytest.mark.parametrize("transpose", [True, False])
def test_one_dimensional_input(everywhere, transpose):
    check(normal((128,)), weights((128, 128)), transpose)


def test_one_output_row(everywhere):
    check(normal((50, 256)), weights((1, 256), "8bit-g64"))


def test_empty_inputs(everywhere):
    w = weights((2, 8, 64))
    assert mx.quantized_matmul(normal((2, 0, 64)), *w.packed).tolist() == [[], []]
    assert mx.gather_qmm(normal((1, 64)), *w.packed, rhs_indices=mx.array([], mx.uint32)).shape == (0, 1, 8)
    assert (
        mx.quantized_matmul(normal((2, 0)), *(each[0, :0] for each in w.packed), transpose=False).tolist()
        == [[0] * 64] * 2
    )


def shifted(array, by):
    """Return the same values, ``by`` elements into a buffer."""
    buffer = mx.concatenate([mx.zeros(by, array.dtype), array.flatten()])
    return buffer[by:].reshape(array.shape)


@pytest.mark.parametrize("m", [2, 40, 300])
@pytest.mark.parametrize("transpose", [True, False])
def test_unaligned_views(everywhere, m, transpose):
    w = weights((192, 192))
    w.packed = tuple(shifted(each, 1) for each in w.packed)
    check(shifted(normal((m, 192)), 3), w, transpose)
    assert_accurate(mx.dequantize(*w.packed), w.dense)


def test_strided_views(everywhere):
    w = weights((2, 80, 256))
    w.packed, w.dense = tuple(each[:, 3:70:2, : each.shape[-1] // 2] for each in w.packed), w.dense[:, 3:70:2, :128]
    check(normal((2, 256, 5)).swapaxes(1, 2)[..., ::2], w)
    check(mx.broadcast_to(normal((128,)), (2, 3, 128)), w)


@pytest.mark.parametrize("transpose", [True, False])
def test_scratch_is_cut_into_parts(kernels, monkeypatch, transpose):
    if kernels.endswith("75") and transpose:
        pytest.skip("sm_75 multiplies bf16 without scratch")
    monkeypatch.setattr(tuning, "SCRATCH_BYTES", 1)
    monkeypatch.setattr(tuning, "SMALL_MATRIX", 0)
    # The Hopper GEMM takes no K that is an odd multiple of 32.
    check(normal((260, 96)), weights((320, 96) if transpose else (96, 320), "4bit-g32"), transpose)
    assert backend_cuda.stats()["kernels"] == {"rows": 1, "dequantize": 3}


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("tokens", [1, 40])
def test_switch_layer_shapes(everywhere, transpose, tokens):
    rhs = np.random.default_rng(0).integers(0, 5, (1, tokens, 2))
    check_gather(normal((1, tokens, 1, 1, 64)), weights((5, 64, 64)), rhs, transpose=transpose)
    check_gather(normal((1, tokens, 2, 1, 64)), weights((5, 64, 64)), rhs, transpose=transpose)


@pytest.mark.parametrize(("items", "m"), [(3, 1), (3, 5), (3, 40), (70, 1)])
def test_left_indices(everywhere, items, m):
    rng = np.random.default_rng(0)
    x, w = normal((2, 2, m, 64)), weights((2, 24, 64))
    check_gather(x, w, rng.integers(0, 2, items), rng.integers(0, 4, items))
    check_gather(x, w, None, rng.integers(0, 4, (items, 1)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int32, np.int64, np.uint64])
def test_index_types(everywhere, dtype):
    check_gather(normal((3, 1, 64)), weights((4, 16, 64)), np.array([3, 0, 2], dtype), np.array([1, 1, 2], dtype))


@pytest.mark.parametrize("counts", [(0, 300, 0, 1, 33, 0), (128, 128), (1, 65, 97), (0, 0, 0, 64)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_idle_and_overloaded_experts_whatever_the_hint(everywhere, counts, shuffled):
    rhs = np.repeat(np.arange(len(counts)), counts)
    rhs = np.random.default_rng(0).permutation(rhs) if shuffled else rhs
    check_gather(normal((len(rhs), 1, 64)), weights((len(counts), 36, 64)), rhs, sorted_indices=True)


@pytest.mark.parametrize("repeats", [1, 20])
@pytest.mark.parametrize("transpose", [True, False])
def test_an_index_out_of_range_picks_the_last_matrix(everywhere, repeats, transpose):
    w, x = weights((3, 64, 64)), normal((2, 1, 64))
    wild = mx.array([0, 3, -1, 2**31 - 1] * repeats)
    out = mx.gather_qmm(x, *w.packed, wild, wild, transpose)
    assert_accurate(out, exact(x)[[0, 1, 1, 1] * repeats] @ w.matrices(transpose)[[0, 2, 2, 2] * repeats])


@pytest.mark.parametrize(("m", "transpose"), [(1, True), (2, True), (1, False)])
def test_more_items_than_a_grid_axis_holds(gpu, m, transpose):
    w, x = weights((7, 64, 64)), normal((70_001, m, 64))
    rhs = np.random.default_rng(0).integers(0, 7, 70_001)
    out = mx.gather_qmm(x, *w.packed, rhs_indices=mx.array(rhs), transpose=transpose)
    assert_accurate(out[-3000:], exact(x)[-3000:] @ w.matrices(transpose)[rhs[-3000:]])


@pytest.mark.parametrize("gathered", [False, True])
def test_over_two_billion_outputs(gpu, gathered):
    w, x = weights((2, 32_768, 64)), normal((66_000, 1, 64))
    if gathered:
        out = mx.gather_qmm(x, *w.packed, rhs_indices=mx.ones(66_000, mx.uint32))
    else:
        out = mx.quantized_matmul(x, *(each[1] for each in w.packed))
    assert out.size > 2**31
    for rows in (slice(0, 4), slice(-4, None)):
        assert_accurate(mx.multiply(out[rows], 1), exact(x)[rows] @ w.dense[1].T)
    del out
    mx.clear_cache()


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32])
@pytest.mark.parametrize("m", [1, 16, 90, 600])
def test_long_sums_are_accurate_and_repeat_bit_for_bit(gpu, dtype, m):
    w, x = weights((256, 14_336), dtype=dtype), normal((m, 14_336), dtype)
    outs = [mx.quantized_matmul(x, *w.packed) for _ in range(3)]
    assert_accurate(outs[0], exact(x) @ w.dense.T)
    assert all(np.array_equal(exact(outs[0]), exact(each)) for each in outs[1:])


def test_routed_rows_repeat_bit_for_bit(gpu):
    w, x = weights((8, 256, 1024)), normal((3000, 1, 1024))
    rhs = mx.array(np.random.default_rng(0).integers(0, 8, 3000))
    outs = [exact(mx.gather_qmm(x, *w.packed, rhs_indices=rhs)) for _ in range(4)]
    assert all(np.array_equal(outs[0], each) for each in outs[1:])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(everywhere, seed):
    rng = np.random.default_rng(seed)
    m, n, k, items = rng.integers(1, 24), rng.integers(40, 160), 64 * rng.integers(1, 6), rng.integers(1, 4)
    check_gather(normal((items, m, k)), weights((3, n, k), seed=seed), rng.integers(0, 3, items))
