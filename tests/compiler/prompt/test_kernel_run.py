"""Kernels that are launched on MLX's stream give the bits that they give as MLX's own nodes."""

import copy
import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import make_prompt_cache
from oracle import exact

from backend_cuda.compiler.prompt.kernel_run import DirectRun
from backend_cuda.runtime import device, mlx_stream
from backend_cuda.tuning import prompt as tuning

pytestmark = pytest.mark.usefixtures("uncompiled")


def build(name="qwen3_5_moe"):
    return tiny_models.build(name, mx.float16, head_dim=64)


def turns(model, lengths=(11, 3), between=lambda cache: None):
    cache, results = make_prompt_cache(model), []
    for length in lengths:
        results.append(model(tiny_models.tokens(1, length, length), cache=cache))
        between(cache)
    return list(map(exact, results))


def test_chunks_give_the_bits_of_nodes(main_kernels, monkeypatch):
    runs, call = [], DirectRun.__call__
    monkeypatch.setattr(DirectRun, "__call__", lambda *arguments: runs.append(1) or call(*arguments))
    monkeypatch.setattr(tuning, "FIRST_CHUNK_LAYERS", 1)
    direct = turns(build())
    assert len(runs) == 2
    monkeypatch.setattr(mlx_stream, "can_borrow", lambda gpu: False)
    np.testing.assert_equal(turns(build()), direct)
    assert len(runs) == 2


def test_this_mlx_lends_its_stream(gpu):
    assert mlx_stream.can_borrow(device.target())


def test_a_state_may_be_any_view(gpu):
    def transposed(cache):
        cache[0][1] = mx.contiguous(cache[0][1].swapaxes(2, 3)).swapaxes(2, 3)

    model = build()
    np.testing.assert_equal(turns(model, between=transposed), turns(model))


def test_weights_that_the_host_has_read_are_found_again(gpu):
    model = build("llama")
    before = turns(model, (20, 30))
    for layer in model.layers:
        np.array(layer.mlp.down_proj.weight)
    mx.clear_cache()
    mx.eval([mx.ones_like(each.mlp.down_proj.weight) for each in model.layers])  # They take the freed memory.
    np.testing.assert_equal(turns(model, (20, 30)), before)


def test_a_cache_is_whole_on_the_host_and_in_a_copy(gpu):
    model = build()
    turns(model)
    cache = make_prompt_cache(model)
    model(tiny_models.tokens(1, 2000), cache=cache)
    at_once = np.array(cache[0][1])
    twin = copy.deepcopy(cache)
    mx.synchronize()
    np.testing.assert_array_equal(at_once, np.array(twin[0][1]))
    assert np.abs(at_once).max() > 0


def test_threads_share_a_program(gpu):
    model, found = build(), []
    expected = turns(model, (300, 40))
    threads = [threading.Thread(target=lambda: found.append(turns(model, (300, 40)))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_equal(found, [expected] * 4)
