"""Experts stream for mlx-vlm's loader as for mlx-lm's."""

import json
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import backend_cuda
from backend_cuda.experts import budget, placement, streamed

utils = pytest.importorskip("mlx_vlm.utils")
tiny_vlms = pytest.importorskip("tiny_vlms")

NAME, EXPERT_BYTES = "qwen3_5_moe", 3 * 64 * 128 * 10 // 16
RAM, DISK = (0, 8, 16), (0, 0, 4)


@pytest.fixture
def folder(tmp_path):
    with mx.stream(mx.cpu):
        utils.save_weights(tmp_path, tiny_vlms.build(NAME, image=True))
    config = tiny_vlms.configuration(NAME, image=True) | {"quantization": {"group_size": 64, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture
def load(folder, monkeypatch, uncompiled):
    monkeypatch.setattr(placement, "MIN_SLOTS", 4)

    def load(resident=2, pool=0, host=0, **options):
        division = budget.Division(resident, pool * EXPERT_BYTES, host * EXPERT_BYTES)
        with mock.patch.object(budget, "divide", return_value=division):
            return utils.load_model(folder, **options)

    return load


def logits(model):
    return np.array(tiny_vlms.logits(model, tiny_vlms.prompt(NAME, 6, image=True), 3))


def streams(model):
    return streamed.any_streams(model.parameters())


@pytest.mark.parametrize("tiers", [RAM, DISK])
def test_results_equal_the_resident_model_s(backend, load, tiers):
    resident, model = load(), load(*tiers)
    assert streams(model) and not streams(resident)
    np.testing.assert_allclose(logits(model), logits(resident), atol=1e-3)
    assert ("disk bytes" in backend_cuda.stats().get("experts", {})) == (tiers == DISK)


def test_progress_is_reported_for_each_layer(cpu, load):
    reports = []
    assert streams(load(*RAM, progress_callback=reports.append))
    assert [each["completed_layers"] for each in reports if each["stage"] == "evaluating_layers"] == [0, 1, 2]


@pytest.mark.parametrize("donate", [False, True])
def test_saving_over_the_checkpoint(backend, folder, load, donate, monkeypatch):
    monkeypatch.setenv("EDGE0_STEP", "0")
    model = load(*DISK)
    model.language_model.model.norm.weight *= 2
    expected = logits(model)
    monkeypatch.setattr(utils, "make_shards", lambda weights: [dict([*weights.items()][i::2]) for i in range(2)])
    utils.save_weights(folder, model, donate_weights=donate)
    assert (folder / "model.safetensors.replaced").exists()
    for each in [load()] if donate else [load(), model]:
        np.testing.assert_array_equal(logits(each), expected)


def test_an_interrupted_save_changes_nothing(cpu, folder, load, monkeypatch):
    model, before = load(*DISK), {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(utils.json, "dump", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        utils.save_weights(folder, model)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
