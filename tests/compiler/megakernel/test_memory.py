"""What programs hold: no copies of the weights, and counters that no host buffer can stand in for."""

import gc
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from megakernel_check import assert_matches
from oracle import exact, normal

from backend_cuda.compiler import megakernel
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.runtime import device, memory
from backend_cuda.runtime.tracing import is_computed

SIDE = 256


def used():
    mx.synchronize()
    return mx.get_active_memory()


def normalized_product(weight, rows):
    x = normal((rows, SIDE), mx.float32)
    return trace(lambda arrays, _: [mx.softmax(arrays[0] @ weight.T, -1) @ weight.T], [x]), [x]


def test_programs_share_the_copy_of_a_view(kernels):
    mx.eval(weight := normal((SIDE, SIDE), mx.float32).T)
    runners, before = [], used()
    for rows in (1, 2, 3):
        runners.append(assert_matches(*normalized_product(weight, rows)))
    assert used() - before < 1.5 * weight.nbytes


@pytest.mark.parametrize("lazy", [False, True])
def test_loaded_views_get_their_own_rows(backend, lazy):
    layer, before = nn.Linear(SIDE, SIDE, bias=False), used()
    whole = normal((SIDE, 4 * SIDE), mx.float32)
    view, expected = whole[:, :SIDE].T, exact(whole)[:, :SIDE].T
    mx.eval([] if lazy else view)
    layer.load_weights([("weight", view)])
    assert layer.weight is view and is_computed(view) != lazy
    del whole
    mx.eval(view)
    assert used() - before < 1.5 * view.nbytes
    np.testing.assert_array_equal(exact(view), expected)
    assert np.array(view, copy=False).flags.c_contiguous


@pytest.mark.parametrize("shape", [(4, 16), (3, 5)])
def test_a_layer_that_loaded_a_lazy_view_can_be_exported(backend, tmp_path, shape):
    layer, source = nn.Linear(*shape, bias=False), normal(shape, mx.float32)
    layer.load_weights([("weight", (2 * source).T)])
    mx.export_function(path := str(tmp_path / "layer.mlxfn"), layer, x := mx.ones((1, shape[0])))
    np.testing.assert_allclose(exact(mx.import_function(path)(x)[0]), exact(x) @ (2 * exact(source)), atol=1e-5)


def test_programs_take_turns_on_one_workspace(kernels):
    """Counters that were left over would let a phase start early, or keep a ticket from being the last."""
    weight = normal((SIDE, SIDE), mx.float32)
    cases = [normalized_product(weight, rows) for rows in (1, 3)]
    runners = [megakernel.build(outputs, device.target()) for outputs, _ in cases]
    expected = [exact(runner(arrays, [])[0]) for runner, (_, arrays) in zip(runners, cases, strict=True)]
    for i in (0, 0, 1, 0, None, 1, 1):
        if i is None:
            with mock.patch.object(mx, "async_eval", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
                runners[0](cases[0][1], [])
            gc.collect()  # The mock holds the launch that was never queued.
            continue
        with mock.patch.object(mx, "zeros", wraps=mx.zeros) as zeros:
            np.testing.assert_array_equal(exact(runners[i](cases[i][1], [])[0]), expected[i])
        assert kernels.startswith("emulated") or not zeros.called
        clean, dirty = runners[i]._workspace.clean, runners[i]._workspace.used
        words = runners[i].assembly.table.counter_bytes // 8
        assert type(clean) is memory.OnGpu and not any(clean.head(words)) and any(dirty.head(words))
