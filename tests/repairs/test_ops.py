"""Sorts, scans and other single ops, and what holds for every repair."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from differential.table import AXES, MANY
from oracle import exact, normal
from repairs.graphs import drawn, names, primitives

from backend_cuda.repairs.common import IS_EARLY

SORTS = {
    "sort": (lambda x: mx.sort(x, 1), lambda x: np.sort(x, 1)),
    "argsort": (lambda x: mx.argsort(x, axis=1), lambda x: np.argsort(x, 1, "stable")),
    "partition": (lambda x: mx.partition(x, 1, 1)[:, 1], lambda x: np.median(x, 1)),
    "argpartition": (lambda x: mx.argpartition(x, kth=0, axis=1)[:, 0], lambda x: x.argmin(1)),
    "topk": (lambda x: mx.topk(x, 1, 1), lambda x: x.max(1, keepdims=True)),
    "median": (lambda x: mx.median(x, 1, True), lambda x: np.median(x, 1, keepdims=True)),
}


def assert_fits(sort, x):
    shapes = [each["inputs"][0] for each in primitives(sort, x) if each["name"].endswith(("Sort", "Partition"))]
    assert shapes and all(rows <= 65535 for rows, _ in shapes)


@pytest.mark.parametrize("name", SORTS)
@pytest.mark.parametrize("shape", [(MANY, 3, 2), (2, 3, *[2] * 10)], ids=["rows", "axes"])
def test_a_sort_fits_the_grid(repaired, name, shape):
    (ours, theirs), x = SORTS[name], normal(shape, mx.float32)
    assert_fits(ours, x)
    np.testing.assert_array_equal(ours(x), theirs(exact(x)))


@pytest.mark.parametrize("name", SORTS)
def test_a_mapped_sort_fits_the_grid(repaired, name):
    (ours, theirs), x = SORTS[name], normal((2, MANY, 1, 3), mx.float32)
    mapped = mx.vmap(mx.vmap(ours), 1, 1)
    assert_fits(mapped, x)
    np.testing.assert_array_equal(exact(mapped(x)).ravel(), theirs(exact(x).reshape(-1, 3)).ravel())


def test_derivatives_of_a_mapped_sort(repaired, stock):
    def first(x):
        return mx.sort(x)[0] + mx.topk(x, 1, None).sum()

    x = normal((4, 3), mx.float32)
    for each in (
        mx.vmap(mx.grad(first)),
        mx.grad(lambda x: mx.vmap(first)(x).sum()),
        mx.vmap(lambda x: mx.jvp(first, [x], [x])[1][0]),
        mx.vmap(lambda x: x + first(mx.arange(3.0))),
    ):
        np.testing.assert_array_equal(each(x), stock(each)(x))


@pytest.mark.parametrize("width", [12, 20, 28])
@pytest.mark.parametrize("scale", [None, 2.0])
def test_hadamard_transform_of_a_base_size(repaired, stock, width, scale):
    x = normal((3, width), mx.float32)
    assert [each["inputs"] for each in primitives(mx.hadamard_transform, x, named="Hadamard")] == [[(3, 2 * width)]]
    wanted = stock(mx.hadamard_transform)(x, scale)
    np.testing.assert_allclose(mx.hadamard_transform(x, scale), wanted, atol=1e-5)


@pytest.mark.parametrize("width", [5, 30, 130])
def test_the_gradient_of_layer_norm_at_an_odd_width(repaired, width):
    x, g, w = (normal(shape, mx.float32, seed) for seed, shape in enumerate([(2, width), (2, width), (width,)]))
    [got] = mx.vjp(lambda x: mx.fast.layer_norm(x, w, w, 1e-5), [x], [g])[1]
    centered, weighted = exact(x) - exact(x).mean(1, keepdims=True), exact(w) * exact(g)
    spread = np.sqrt(centered.var(1, keepdims=True) + 1e-5)
    unit = centered / spread
    wanted = (weighted - weighted.mean(1, keepdims=True) - unit * (weighted * unit).mean(1, keepdims=True)) / spread
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_sort_of_rows_that_lie_in_another_order(repaired):
    x = normal((3, 4, 5), mx.float32)
    assert ("Contiguous" in drawn(mx.sort(x.swapaxes(0, 1)))) == IS_EARLY
    np.testing.assert_array_equal(mx.sort(x.swapaxes(0, 1)), np.sort(exact(x).swapaxes(0, 1)))


def rotate(x):
    return mx.fast.rope(x, 16, traditional=False, base=100.0, scale=1.0, offset=3)


@pytest.mark.parametrize("shape", [(1, 4, 1, 16), (2, 4, 5, 16), (130, 1, 1, 16)])
def test_rope_of_a_broadcast_and_of_its_gradient(repaired, stock, shape):
    def both():
        x = mx.broadcast_to(mx.arange(16.0), shape)
        return [rotate(x), mx.grad(lambda x: rotate(x).sum())(mx.zeros(shape))]

    np.testing.assert_allclose(mx.stack(both()), mx.stack(stock(both)()), atol=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["cumsum", "cummax", "cumprod"])
def test_an_exclusive_scan_of_a_temporary(repaired, stock, name, reverse):
    def scan(x):
        return getattr(x * 1, name)(0, reverse=reverse, inclusive=False)

    x = 1 + normal((70, 3), mx.float32) / 9
    assert all(each["arguments"][3] or each["inputs"] == [(1, 3)] for each in primitives(scan, x, named="Scan"))
    np.testing.assert_allclose(scan(x), stock(scan)(x), rtol=1e-5)


def test_the_gradient_of_a_long_product(repaired):
    x, gradient = 1 + normal((70, 6), mx.float32) / 9, mx.grad(lambda x: x[:, ::2].prod(0).sum())
    assert all(each["inputs"][0][-1] <= 32 for each in primitives(gradient, x, named="Scan"))
    np.testing.assert_allclose(gradient(x)[:, ::2], (exact(x).prod(0) / exact(x))[:, ::2], rtol=1e-4)


@pytest.mark.parametrize("shape", [(2500, 2), (2,), ()], ids=str)
def test_the_gradient_of_assigning_through_a_long_mask(repaired, stock, shape):
    def loss(values):
        x = mx.zeros((5000, 2))
        x[mx.arange(5000) % 2 == 0] = values
        return (x * mx.arange(5000)[:, None] / 5000).sum()

    values = normal(shape, mx.float32)
    assert "MaskedScatter" not in names(loss, values)
    for got, wanted in zip(mx.value_and_grad(loss)(values), stock(mx.value_and_grad(loss))(values), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3)


ALONG = {
    "argmax": lambda m, x, i: x.argmax(3),
    "take": lambda m, x, i: m.take(x, i.flatten()[:3], axis=-2),
    "take_along_axis": lambda m, x, i: m.take_along_axis(x, i[:1], 3),
}


@pytest.mark.parametrize("op", ALONG.values(), ids=ALONG)
def test_one_axis_of_twelve(repaired, op):
    x, indices = normal(AXES, mx.float32), (normal(AXES, seed=2) > 0).astype(mx.int32)
    found = [each for each in primitives(partial(op, mx), x, indices) if each["name"].startswith(("Arg", "Gather"))]
    assert [len(each["inputs"][0]) for each in found] == [3]
    np.testing.assert_array_equal(op(mx, x, indices), op(np, np.array(x), np.array(indices)))


def test_a_dynamic_slice_at_indices_that_are_a_view(repaired):
    x, indices = mx.arange(30).reshape(5, 6), mx.array([9, 1, 9, 2])[1::2]
    assert mx.slice(x, indices, (0, 1), (1, 2)).tolist() == [[8, 9]]
    assert mx.slice_update(x, mx.array([[-1]]), indices, (0, 1))[1, 2].item() == -1


def every_route(x):
    shifted = x.flatten()[1:37].reshape(3, 12)
    return mx.fast.layer_norm(mx.hadamard_transform(shifted)[:, :5], None, None, 1e-5)


def test_repairs_survive_transformations(repaired, stock, tmp_path):
    xs, path = normal((2, 4, 10), mx.float32), str(tmp_path / "routes.mlxfn")
    mx.export_function(path, every_route, xs[0])
    wanted = stock(every_route)(xs[1])
    for got in (mx.vmap(every_route)(xs)[1], mx.compile(every_route)(xs[1]), mx.import_function(path)(xs[1])[0]):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_shapeless_function_is_repaired_for_each_shape(repaired):
    sort = mx.compile(lambda x: mx.sort(x), shapeless=True)
    for rows in (MANY, MANY + 1):
        x = normal((rows, 2), mx.float32)
        np.testing.assert_array_equal(sort(x), np.sort(exact(x)))


def test_a_cpu_stream_is_left_alone(backend):
    assert names(lambda x: mx.sort(x, stream=mx.cpu), mx.zeros((MANY, 2))) == ["Sort"]


def test_a_traced_step_is_left_alone(repaired):
    from backend_cuda.compiler.frontend.opaque_ops import recording

    def traced(x):
        with recording(x, []):
            return mx.sort(x.T[:, 1:], 0)

    assert names(traced, mx.zeros((10_000_019, 2))) == ["Transpose", "Slice", "Sort"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mx.sort(x, 2), r"\[sort\]"),
        (lambda x: mx.topk(x, 3), r"\[topk\]"),
        (lambda x: x.transpose(0, 0), r"\[transpose\]"),
        (lambda x: mx.split(x, 3, 1), "split"),
        (lambda x: x[1:, 1:, 1:], "Too many indices"),
        (lambda x: mx.gather_mm(x, x, None, mx.array([0])), r"\[gather_mm\]"),
    ],
)
def test_errors_are_mlxs_own(repaired, call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call(mx.zeros((MANY, 2)))
