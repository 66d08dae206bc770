"""``edge0-cuda bench``, on a tiny model."""

import json

import pytest
import tiny_models

from backend_cuda.cli import bench, main, timing


@pytest.fixture
def tiny(monkeypatch):
    lengths = {"SHORT": 4, "LONG": 8, "LONGEST": 12, "HISTORY": 4, "TURNS": (4,), "NEW_LENGTHS": (range(3, 4),)}
    repeats = {"_ANSWER": 1, "_WARM_UP_STEPS": 2, "_TIMED_STEPS": 2, "_WARM_UP_RUNS": 0, "_TIMED_RUNS": 1}
    for name, value in (lengths | repeats).items():
        monkeypatch.setattr(timing, name, value)
    return tiny_models.build("qwen3_moe", vocab_size=30000)


def test_bench_writes_every_figure_and_a_chart(cpu, uncompiled, tiny, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(bench, "load", lambda name: tiny)
    report, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    assert main(["bench", "mine", "--full", "--no-stock", "--json", str(report), "--chart", str(chart)]) == 0
    figures = json.loads(report.read_text())["backends"]["cpu"]["mine"]
    assert figures.pop("kernels compiled for it") == 0
    assert {"4 more tokens (ms)", "3 more tokens, new (ms)", "follow-up turn (ms)", "peak memory (GB)"} < set(figures)
    assert len(figures) == 14 and min(figures.values()) > 0
    assert chart.read_bytes().startswith(b"\x89PNG")
