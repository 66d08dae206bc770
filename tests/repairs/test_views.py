"""Views at odd offsets, and transposes that MLX's CUDA kernels cannot copy."""

import mlx.core as mx
import numpy as np
import pytest
from differential.table import LONG
from oracle import exact, normal
from repairs.graphs import names, primitives

CUTS = {
    "flat": lambda m, x: x.reshape(-1)[1:257],
    "row": lambda m, x: x.reshape(2, -1)[1, 3:259],
    "odd rows": lambda m, x: x.reshape(-1, 3)[1:].reshape(-1)[:256],
    "from the end": lambda m, x: x.reshape(1, -1)[..., None, -257:-1],
    "split": lambda m, x: m.split(x.reshape(-1), [5, 261])[1],
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_a_product_takes_a_view_at_any_offset(repaired, cut, dtype):
    x, w = normal((24, 24), dtype), normal((16, 16), dtype)
    assert names(lambda x: cut(mx, x), x).count("Concatenate") == 1
    wanted = cut(np, exact(x)).reshape(16, 16) @ exact(w)
    np.testing.assert_allclose(exact(cut(mx, x).reshape(16, 16) @ w), wanted, rtol=1e-2, atol=1e-2)


def test_overlapping_windows_are_not_copied_out(repaired):
    x, windows = mx.arange(99.0), lambda x: mx.as_strided(x, (64, 32), (1, 1), 3)
    assert [each["inputs"][0] for each in primitives(windows, x, named="Concatenate")] == [(96,)]
    np.testing.assert_array_equal(windows(x), np.arange(64)[:, None] + np.arange(3, 35))


@pytest.mark.parametrize(
    "key",
    [
        1,
        (),
        ...,
        None,
        np.s_[:, 3:],
        np.s_[..., 4:],
        np.s_[..., 1::2],
        np.s_[..., 1],
        np.s_[1, 2, 3],
        np.s_[:, [1], 1:],
    ],
    ids=str,
)
def test_other_indexing_copies_nothing_more(repaired, key):
    x = normal((2, 5, 8), mx.float32)
    assert "Concatenate" not in names(lambda x: x[key], x)
    np.testing.assert_array_equal(x[key], np.array(x)[key])


@pytest.mark.parametrize(
    "transpose",
    [lambda x: x.T, lambda x: x.transpose(), lambda x: mx.swapaxes(x, 0, 1), lambda x: x[None].moveaxis(-1, 1)[0]],
)
def test_a_long_transpose_is_copied_by_the_general_kernel(repaired, transpose):
    x = mx.arange(2 * LONG).reshape(LONG, 2)
    assert "Concatenate" in names(transpose, x) and "Concatenate" not in names(transpose, x[1:])
    np.testing.assert_array_equal(mx.contiguous(transpose(x)), np.arange(2 * LONG).reshape(LONG, 2).T)


def test_a_product_reads_a_long_transpose_in_place(repaired):
    query, table = mx.ones((1, 2)), mx.ones((LONG, 2))
    assert names(lambda query, table: query @ table.T, query, table) == ["Transpose", "Matmul"]
    changed = table.T
    changed *= 3
    assert (query @ changed).min().item() == 6


@pytest.mark.parametrize("axes", [11, 17])
def test_many_axes_are_moved_a_few_at_a_time(repaired, axes):
    x, order = normal((3, *[2] * (axes - 1)), mx.float32), np.random.default_rng(0).permutation(axes).tolist()
    for each in primitives(lambda x: x.transpose(order), x, named="Transpose"):
        assert np.count_nonzero(np.diff(each["arguments"][0]) != 1) < 9
    [y], [back] = mx.vjp(lambda x: x.transpose(order), [x], [x.transpose(order)])
    np.testing.assert_array_equal(mx.contiguous(y), np.array(x).transpose(order))
    np.testing.assert_array_equal(mx.contiguous(back), x)
