"""``gather_mm``, ``matmul``, ``addmm`` and convolutions."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal
from repairs.graphs import drawn, names, primitives

from backend_cuda.repairs import convolution, gather_mm, groups, products


def floats(*shapes):
    return [normal(shape, mx.float32, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("rows", "matrices", "indices"),
    [
        ((4, 2, 32), (4, 32, 8), [0, 1, 1, 3]),
        ((4, 130, 1), (4, 1, 130), [0, 1, 1, 3]),
        ((3, 1, 16), (1025, 16, 8), [0, 7, 1024]),
        ((2, 1, 1, 16), (4, 16, 8), [[0, 1], [1, 3]]),
    ],
)
def test_gather_mm_and_its_gradient(repaired, rows, matrices, indices, is_sorted):
    indices, (a, b) = mx.array(indices, mx.uint32), floats(rows, matrices)

    def gathered(a, b):
        return mx.gather_mm(a, b, rhs_indices=indices, sorted_indices=is_sorted)

    cotangents = floats(gathered(a, b).shape)
    got, wanted = (mx.vjp(each, [a, b], cotangents) for each in (gathered, lambda a, b: a @ b[indices]))
    for ours, theirs in zip((*got[0], *got[1]), (*wanted[0], *wanted[1]), strict=True):
        np.testing.assert_allclose(exact(ours), exact(theirs), atol=1e-4)


@pytest.mark.parametrize("side", ["lhs_indices", "rhs_indices"])
def test_gather_mm_has_no_gradient_for_indices(repaired, side):
    a, b, scores = floats((4, 2, 8), (4, 8, 2), (4,))

    def gradient(stop):
        return mx.grad(lambda scores: mx.gather_mm(a, b, **{side: stop(mx.argsort(scores))}).sum())(scores)

    assert not gradient(mx.stop_gradient).any()
    with pytest.raises(ValueError, match="stop_gradient"):
        gradient(lambda indices: indices)


@pytest.mark.parametrize("limit", [2**31 - 1, 1100], ids=["whole", "in pieces"])
def test_gather_mm_takes_only_its_sound_kernels(repaired, monkeypatch, limit):
    monkeypatch.setattr(gather_mm, "_MAX_BYTES", limit)
    monkeypatch.setattr(gather_mm, "IS_EARLY", True)
    (a, b), indices = floats((9, 3, 16), (10, 20, 8)), mx.array([4, 0, 9, 2, 2, 7, 1, 0, 5])

    def gathered(a, b):
        return mx.gather_mm(a, b[:, :16], rhs_indices=indices)

    found = primitives(gathered, a, b, named="GatherMM")
    assert (len(found) == 1) == (limit > b.nbytes)
    for each in found:
        (_, height, _), (count, depth, width) = each["inputs"][:2]
        assert height == 1 and each["arguments"] == [False, True] and (count - 1) * depth * width * 4 <= limit
    np.testing.assert_allclose(gathered(a, b), exact(a) @ exact(b)[np.array(indices), :16], atol=1e-4)


def test_decoding_with_experts_is_left_alone(repaired):
    x, w, indices = mx.zeros((1, 1, 1, 512)), mx.zeros((8, 256, 512)), mx.array([[1, 5]], mx.uint32)
    mx.eval(x, w)
    assert "Flatten" not in drawn(mx.gather_mm(x, w.swapaxes(-1, -2), rhs_indices=indices))


@pytest.mark.parametrize(("a", "b"), [((0, 4), (4, 3)), ((4, 0), (0, 3)), ((2, 4), (4, 0))])
def test_empty_products(repaired, a, b):
    x, w, c = floats(a, b, b[1:])
    assert "Matmul" not in names(lambda x, w: x @ w, x, w)
    np.testing.assert_array_equal(mx.addmm(c, x, w) * 1, exact(c) + exact(x) @ exact(w))
    assert mx.grad(lambda x: (x @ w).sum())(x).abs().sum().item() == 0


@pytest.mark.parametrize(("a", "b"), [((8,), (8, 9)), ((2, 1, 8), (2, 8, 9)), ((9, 8), (8,)), ((9, 8), (8, 1))])
def test_a_huge_matrix_meets_two_vectors(repaired, monkeypatch, a, b):
    monkeypatch.setattr(products, "_MOST", 64)
    x, w = floats(a, b)
    [product] = primitives(lambda x, w: x @ w, x, w, named="Matmul")
    assert 1 not in product["inputs"][0] + product["inputs"][1]
    np.testing.assert_allclose(x @ w, exact(x) @ exact(w), atol=1e-5)


def test_addmm_over_several_batch_axes(repaired):
    c, a, b = floats((8,), (2, 3, 8, 16), (2, 1, 16, 8))
    assert "AddMM" not in names(mx.addmm, c, a, b)
    np.testing.assert_allclose(mx.addmm(c, a, b, 0.5, 2), 0.5 * exact(a) @ exact(b) + 2 * exact(c), atol=1e-5)


def test_transposed_convolutions_that_differ_only_in_stride(repaired, stock, monkeypatch):
    monkeypatch.setattr(convolution, "_spreads", {})
    x, w = floats((2, 13, 4), (4, 3, 4))
    for stride, batch in ((1, 2), (2, 3), (3, 4), (2, 3)):
        [node] = primitives(lambda x, w, n=stride: mx.conv_transpose1d(x, w, n), x, w, named="Convolution")
        assert node["inputs"][0][0] == (batch if convolution.IS_EARLY else 2)
        wanted = stock(mx.conv_transpose1d)(x, w, stride)
        np.testing.assert_allclose(mx.conv_transpose1d(x, w, stride=stride), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "convolve",
    [
        lambda x, w: mx.conv1d(x, w, 3, 2, 2, 2),
        lambda x, w: mx.conv1d(x, w, padding=1, groups=2),
        lambda x, w: mx.conv_transpose1d(x, w, 2, 1, output_padding=1, groups=2),
        lambda x, w: mx.conv_general(x, w, 2, ([1], [1]), 2, 1, 2, True),
    ],
)
def test_grouped_convolutions_and_their_gradients(repaired, stock, convolve):
    def both(x, w):
        [out], gradients = mx.vjp(convolve, [x, w], [convolve(x, w)])
        return [out, *gradients]

    x, w = floats((2, 19, 4), (6, 3, 2))
    with mock.patch.object(groups, "_transposed", wraps=groups._transposed) as route:
        results = both(x, w)
    assert route.called
    for got, wanted in zip(results, stock(both)(x, w), strict=True):
        np.testing.assert_allclose(exact(got), exact(wanted), atol=1e-3)
