"""A model gives the same results wherever its experts are."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from mlx_lm.models.cache import make_prompt_cache

import backend_cuda
from backend_cuda.experts import streamed

TIERS = {"smallest pool": (0, 4, 64), "large pool": (1, 40, 48), "disk": (1, 0, 4)}


def forced(model, prompt=40, steps=5, seed=0):
    cache = make_prompt_cache(model)
    tokens = [tiny_models.tokens(1, prompt, seed), *tiny_models.tokens(steps, 1, seed)[:, None]]
    return np.array([np.array(model(each, cache=cache)[0, -1]) for each in tokens])


def store_of(model):
    layer = model.layers[-1].mlp.switch_mlp.up_proj
    return streamed.find(layer.weight, layer.scales, layer.biases).store


@pytest.mark.parametrize("tiers", TIERS)
def test_results_equal_the_resident_model_s(everywhere, checkpoint, load, tiers, monkeypatch):
    if everywhere == "emulated-sm75":
        pytest.skip("the pool's code is the same on every GPU")
    resident, model = load(folder := checkpoint()), load(folder, *TIERS[tiers])
    compiled = forced(model, 3)
    step, counts = (backend_cuda.stats().get(section, {}) for section in ("step", "experts"))
    assert ("replays" in step) == (tiers != "disk" and everywhere != "reference")
    assert any("than their pool can take" in reason for reason in backend_cuda.stats()["prompt"])
    assert ("disk bytes" in counts) == (tiers == "disk")
    if everywhere != "reference":
        assert counts["gpu misses"] > 0 and (counts["gpu hits"] > 0) == (tiers == "large pool")
    monkeypatch.setenv("EDGE0_STEP", "0")
    np.testing.assert_allclose(compiled, forced(resident, 3), atol=1e-3)
    np.testing.assert_array_equal(forced(model, steps=1), forced(resident, steps=1))


def test_experts_stored_one_by_one_behind_links(backend, checkpoint, load, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EDGE0_STEP", "0")  # Only a resident model's prompt is compiled.
    folder, linked = checkpoint(), tmp_path_factory.mktemp("snapshot é")
    expected = forced(load(folder), steps=0)
    for path in checkpoint(per_expert=True).iterdir():
        path.chmod(0o444)
        (linked / path.name).symlink_to(path)
    model = load(linked, 0, 8, 64)
    assert store_of(model).host.is_complete
    np.testing.assert_array_equal(forced(model, steps=0), expected)


def test_whole_tensors_are_never_loaded(cpu, checkpoint, load):
    folder = checkpoint()
    gc.collect()
    before = mx.get_active_memory()
    model = load(folder, 0, 4, 64)
    mx.eval(model.parameters(), model)
    forced(model)
    assert mx.get_active_memory() - before < sum(x.nbytes for _, x in tiny_models.tree_flatten(model.parameters())) / 2


def test_a_replaced_or_edited_weight_stops_streaming(backend, checkpoint, load):
    models = load(folder := checkpoint()), load(folder, 0, 8, 64)
    for model in models:
        forced(model)
        model.layers[1].mlp.switch_mlp.up_proj.scales *= 2
        down = model.layers[2].mlp.switch_mlp.down_proj
        down.biases = down.biases + 0.01
    np.testing.assert_allclose(*map(forced, models), atol=1e-3)


def test_threads_share_the_smallest_pool(backend, checkpoint, load):
    model = load(checkpoint(), 0, 4, 64)
    forced(model, 2)
    alone = [forced(model, 2, 12, seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: forced(model, 2, 12, seed), range(3)))
    np.testing.assert_allclose(together, alone, atol=1e-3)


def test_expected_experts_are_read_ahead_and_once(cpu, checkpoint, load):
    store = store_of(model := load(checkpoint(), 0, 0, 4))
    store.expect(0, [1, 2]), store.expect(3, [5, 6, 7])
    assert backend_cuda.stats()["experts"]["disk reads"] == 4
    store.host.require(store.keys(0, [2, 1]))
    store.host.require(store.keys(2, [9]))
    [w] = store.gather(3, range(1), mx.array([6, 5]), False)
    assert backend_cuda.stats()["experts"]["disk reads"] == 5
    assert any(
        mx.array_equal(w, each.weight[6:4:-1])
        for each in model.layers[3].mlp.switch_mlp.children().values()
        if "weight" in each
    )


def test_memory_is_released_with_the_model(backend, checkpoint, load):
    forced(model := load(checkpoint(), 0, 8, 64))
    store = weakref.ref(store_of(model))
    del model
    gc.collect()
    assert store() is None


def test_training_is_refused(backend, checkpoint, load):
    block = load(checkpoint(), 0, 8, 64).layers[0].mlp
    with pytest.raises(backend_cuda.BackendError, match=r"cannot run inside mx\.grad"):
        mx.grad(lambda x: block(x).sum())(mx.ones((1, 1, 128)))
