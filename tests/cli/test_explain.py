"""``edge0-cuda explain``, on a tiny model."""

import json
from collections import defaultdict
from itertools import pairwise
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models

from backend_cuda.cli import bench, explain, main, timing
from backend_cuda.runtime import device


@pytest.fixture
def model(kernels, uncompiled, monkeypatch):
    if kernels.endswith("75"):
        pytest.skip("nothing here differs on sm_75")
    monkeypatch.setattr(timing, "prompt", lambda length: tiny_models.tokens(1, length)[0])
    monkeypatch.setattr(explain, "_TIMED_STEPS", 1)
    if kernels == "emulated":  # A prompt's kernels would take most of the time.
        monkeypatch.setattr(explain, "_prefill", mock.patch.object(device, "target", lambda *_: None)(explain._prefill))
    return tiny_models.build("llama", hidden_size=64, num_hidden_layers=1)


def test_the_timeline_has_each_phase_after_those_that_it_waits_for(model, tmp_path):
    text = "\n".join(explain.explain(model, 1, file := tmp_path / "step.json"))
    events = json.loads(file.read_text())["traceEvents"]
    phases = [event for event in events if event.get("cat") == "phase"]
    assert f"One launch of {len(phases)} phases" in text and str(file) in text
    assert "attention[" in text and "sigmoid multiply" in text and "cache_write[1, 2, 1, 32]" in text
    edges = [(phases[earlier], phase) for phase in phases for earlier in phase["args"]["waits for"]]
    assert len(edges) >= len(phases) - 2
    for earlier, later in edges:
        assert earlier["ts"] + earlier["dur"] <= later["ts"] + 0.001

    starts, ends = ([event for event in events if event["ph"] == kind] for kind in "sf")
    for start, end, (earlier, later) in zip(starts, ends, edges, strict=True):
        assert start["id"] == end["id"]
        for arrow, phase in ((start, earlier), (end, later)):
            assert arrow["tid"] == phase["tid"] and phase["ts"] <= arrow["ts"] <= phase["ts"] + phase["dur"] + 0.001

    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], round(event["ts"] + event["dur"], 3)))
    assert all(end <= start for track in tracks.values() for (_, end), (start, _) in pairwise(sorted(track)))
    assert any(event.get("cat") == "wait" for event in events)


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, x):
        return self.function(x)


def test_calls_are_listed(model):
    model.model.norm = Through(lambda x: mx.cummax(x, axis=-1))
    lines = list(explain.explain(model, 1))
    assert lines[0].startswith("2 megakernels") and lines[0].endswith("with 1 calls among them.")
    count, microseconds, name = lines[-1].split(maxsplit=2)
    assert count == "1" and float(microseconds) > 0 and "Scan" in name


def test_a_step_that_is_declined_says_why(model, monkeypatch, tmp_path):
    monkeypatch.setattr("backend_cuda.tuning.megakernel.MAX_SOURCE", 0)
    text = "\n".join(explain.explain(model, 1, tmp_path / "step.json"))
    assert "because of a step whose code would take minutes" in text and not list(tmp_path.iterdir())


def test_the_path_is_checked_before_the_model_is_loaded(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "load", pytest.fail)
    assert main(["explain", "mine", "--timeline", str(tmp_path / "no" / "step.json")]) == 1
    assert "there is no folder" in capsys.readouterr().err
