"""The script that writes the published figures from the results file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CARD = "NVIDIA H100 80GB HBM3"


def report(root, *arguments):
    command = [sys.executable, root / "benchmarks/report", *arguments]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def vllm_line(model, **figures):
    return json.dumps({"engine": "vllm 0.26.0", "model": model, "compiled": True, **figures})


def test_the_pages_and_the_chart_are_up_to_date():
    done = report(ROOT, "--check")
    assert done.returncode == 0, done.stderr


def test_a_figure_edited_by_hand_is_noticed(copy):
    readme = copy / "README.md"
    readme.write_text(readme.read_text().replace("Edge0-8B decodes ", "Edge0-8B decodes 1"))
    assert "Out of date: README.md" in report(copy, "--check").stderr


def test_every_kind_of_run_is_merged(copy):
    pytest.importorskip("matplotlib")
    header = {"card": CARD, "mlx": "0.32.5"}
    bench = {"decode": 90001.4, "first token (s)": 77.7, "kernels compiled for it": 0}
    generation = {"model": "llama-3.1-8b", "bits": "6", "dtype": "bfloat16", "generation": {"ours": {"decode": 90002}}}
    packages = {
        "decode": {"unit": "tok/s", "ours": 90008, "stock": 30000, "mlx-lm": 100000},
        "first token": {"unit": "ms", "ours": 12.5, "stock": 50},
    }
    files = {
        "bench.json": header | {"backends": {"cuda": {"llama-3.1-8b": bench}}},
        "generation.json": header | generation,
        "edge0.json": {"device": CARD, "tier": "edge0-8b", "short_context": {"decode_tok_s": 90003}},
        "kernels.json": {"card": f"{CARD}, MLX 0.32.5", "microseconds": {"a product": {"ours": 90004}}},
        "attention.json": header | {"attention": {"a layer": {"ours new": 90005}}},
        "packages.json": header | {"packages": {"qwen3-vl-2b": packages}},
        "cold.json": header | {"cold_start": {"mlx-lm: first token": {"ours": 90009}}},
    }
    for name, contents in files.items():
        (copy / name).write_text(json.dumps(contents, indent=1))
    lines = [vllm_line("llama-8b", prefill=90006), "A log line", vllm_line("llama-8b:marlin", prefill=90007)]
    (copy / "vllm.log").write_text("\n".join([*lines, vllm_line("qwen3-30b-a3b", error="it failed")]))

    done = report(copy, *files, "vllm.log", "--commit", "1234567")
    assert done.returncode == 0, done.stderr
    page = (copy / "docs/benchmarks.md").read_text()
    assert [page.count(f"90,00{i}") for i in range(1, 10)] == [1, 1, 1, 1, 1, 0, 1, 1, 1]
    assert "| Qwen3-VL-2B | 90,008 | 30,000 | 3.0 | 100,000 | 0.9 |" in page
    assert "| Qwen3-VL-2B | 12.5 | 50 | 4.0 |" in page
    assert "kernels cached, s | 77.7 |" in page and "commit 1234567" in page
    assert "Edge0-8B decodes 90,003" in (copy / "README.md").read_text()
    assert (copy / "docs/speed.png").read_bytes() != (ROOT / "docs/speed.png").read_bytes()
    assert report(copy, "--check").returncode == 0


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Traceback", "holds no figures"),
        (json.dumps({"card": "CPU", "backends": {"mlx": {"ling-8b": {"decode": 1}}}}), "on the CPU"),
        (vllm_line("llama-8b", decode=1), "Give --card"),
    ],
)
def test_a_doubtful_file_changes_nothing(copy, text, reason):
    (copy / "run.json").write_text(text)
    done = report(copy, "run.json")
    assert done.returncode == 1 and reason in done.stderr
    assert (copy / "benchmarks/results.json").read_bytes() == (ROOT / "benchmarks/results.json").read_bytes()
