"""Calls that MLX's JIT serves. They need a process of their own, whose MLX has compiled nothing."""

import json

import mlx.core as mx
import numpy as np
from oracle import DTYPES, exact, normal

import backend_cuda
from backend_cuda.runtime import stock

SHAPES = [(24,), (5, 8), (3, 1, 7), (2, 3, 4, 8), (2, 1, 2, 3, 2, 2, 2, 8), (70, 4099)]
PICKED = [(), (1, 1), (3,), (3, 1), (1, 2, 1, 3, 1), (2, 1, 2, 2, 1, 1)]
"""Shapes of several arrays of indices."""


def views(shape, dtype, seed=1):
    yield normal(shape, dtype, seed)
    yield normal(shape[::-1], dtype, seed).T
    yield normal(shape, dtype, seed)[..., ::-1]
    yield mx.broadcast_to(normal([size if axis % 2 else 1 for axis, size in enumerate(shape)], dtype, seed), shape)


def indices(shape, size):
    return mx.array(np.random.default_rng(2).integers(-size, size, shape[::-1], np.int32)).T


def fused():
    def gated(x, y, scale):
        return mx.where(x > 1, -mx.inf, mx.sigmoid(x) * y), mx.maximum(mx.abs(x) * scale, y) + 0.5

    def smooth(x, y, _scale):
        return mx.tanh(mx.logaddexp(x, y)) + mx.erf(mx.sqrt(mx.exp(x))), (x > y).astype(mx.int32) * 3

    for function in (gated, smooth):
        on_gpu = mx.compile(function)
        for dtype in DTYPES.values():
            for shape in [(), (1,), (1, 1), *SHAPES, (2,) * 10]:
                for x in views(shape, dtype) if shape else [normal((), dtype)]:
                    yield on_gpu, function, (x, normal(shape, dtype, 2), mx.array(1.5, dtype))


def gathers():
    for dtype in (mx.bfloat16, mx.float32):
        for shape in SHAPES:
            for x in views(shape, dtype):
                for picked in ((), (1, 1), (4,), (2, 1, 3), (2, 3, 1)):
                    yield stock.getitem, stock.getitem, (x, (..., indices(picked, shape[-1])))
                for axis in {0, len(shape) // 2, len(shape) - 1}:
                    chosen = indices((*shape[:axis], 3, *shape[axis + 1 :]), shape[axis])
                    for each in (chosen, mx.contiguous(chosen)):
                        yield stock.take_along_axis, stock.take_along_axis, (x, each, axis)
    for picked in PICKED:
        for arrays in (2, 3, 4):
            where = tuple(indices(picked, size) for size in (5, 6, 3, 2)[:arrays])
            yield stock.getitem, stock.getitem, (normal((5, 6, 3, 2)), where)
    yield mx.slice, mx.slice, (normal((5, 6)), mx.array([2]), (1,), (5, 3))


def scatters():
    def added(x, where, values):
        return x.at[where].add(values)

    def assigned(x, where, values):
        x = x + 0
        x[where] = values
        return x

    for dtype in (mx.bfloat16, mx.float32):
        for shape in SHAPES[:4]:
            for x in views(shape, dtype):
                for picked in ((), (1, 1), (2,), (1, 3, 1)):
                    where = indices(picked, shape[0])
                    for values in views((*picked, *shape[1:]) or (1,), dtype, 3):
                        yield added, added, (x, where, values.reshape(*picked, *shape[1:], 1).squeeze(-1))
                yield assigned, assigned, (x, mx.array([1, 0]), normal((2, *shape[1:]), dtype, 3))
                yield assigned, assigned, (x, x > 0, normal((x.size,), dtype, 3))
                for axis in range(len(shape)):
                    along = (*shape[:axis], 1, *shape[axis + 1 :])
                    for values in views(along, dtype, 3):
                        yield mx.put_along_axis, mx.put_along_axis, (x, indices(along, shape[axis]), values, axis)
    for picked in PICKED:
        for sizes in ((5, 6), (5, 6, 3)):
            where = tuple(indices(picked, size) for size in sizes)
            yield added, added, (normal((5, 6, 3), mx.float32), where, normal((*picked, *(3,)[: 3 - len(sizes)])))
    yield added, added, (normal((5, 8)), (slice(1, 3), slice(None, None, 2)), normal((2, 4)))


def check(cases):
    """Print how MLX's modules were compiled."""
    for on_gpu, on_cpu, arguments in cases():
        ours = on_gpu(*arguments)
        mx.eval(ours, arguments)
        with mx.stream(mx.cpu):
            expected = on_cpu(*arguments)
        for got, wanted in zip(*([each] if type(each) is mx.array else each for each in (ours, expected)), strict=True):
            tolerance = 1e-5 if got.dtype == mx.float32 else 3e-2
            np.testing.assert_allclose(exact(got), exact(wanted), tolerance, tolerance, err_msg=str(on_cpu))
    print(json.dumps(backend_cuda.stats().get("mlx_jit")))
