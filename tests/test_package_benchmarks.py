"""The benchmark of other packages, and the random checkpoints of mlx-vlm's models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from backend_cuda.synthetic import vlm_configs, vlms

BENCHMARK = Path(__file__).parents[1] / "benchmarks/packages"


def benchmark(*arguments):
    return subprocess.run([sys.executable, BENCHMARK, "--tiny", *arguments], capture_output=True, text=True)


def test_workers_take_turns_and_write_their_figures(tmp_path):
    done = benchmark("small-networks", "--processes", "2", "--json", tmp_path / "figures.json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "figures.json").read_text())["packages"]["small-networks"]
    assert [set(row) for row in rows.values()] == [{"unit", "ours", "op by op", "stock"}] * 2


def test_an_unfinished_case_is_a_failure():
    done = benchmark("small-networks:ours", "--seconds", "0")
    assert done.returncode == 1 and "small-networks | ours: out of time" in done.stdout


def test_mlx_vlm_loads_a_checkpoint_and_mlx_lm_agrees(tmp_path, uncompiled):
    mlx_vlm = pytest.importorskip("mlx_vlm")
    import mlx.core as mx
    from PIL import Image

    published = vlm_configs.tiny(vlm_configs.PUBLISHED["qwen3-vl-2b"])
    vlms.write_checkpoint(tmp_path / "model", published)
    model, processor = mlx_vlm.load(str(tmp_path / "model"))
    prompt = mlx_vlm.apply_chat_template(processor, model.config, "Describe it.", num_images=1)
    inputs = mlx_vlm.prepare_inputs(processor, [Image.new("RGB", (64, 96))], prompts=prompt)
    assert (inputs["input_ids"] == model.config.image_token_id).sum() == 2 * 3
    tokens = mx.arange(5)[None]
    twin, own = vlms.in_mlx_lm(published, model)(tokens), model.language_model(tokens).logits
    assert mx.abs(twin - own).max() < 0.05 * mx.abs(own).max()
