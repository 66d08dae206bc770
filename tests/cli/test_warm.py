"""``edge0-cuda warm``: a cache that is filled on one device leaves nothing to compile on another."""

import json
import shutil
from importlib.util import find_spec

import pytest
from processes import TESTS, python
from tiny_checkpoint import write_tiny_checkpoint

from backend_cuda.cli import main

DEVICE = """
import contextlib, json, backend_cuda
if {emulated}:
    import emulator
    emulator.FLAGS = emulator.FLAGS.replace("-O1", "-O0")  # Many kernels compile here, and each runs briefly.
with emulator.emulating() if {emulated} else contextlib.nullcontext():
    import mlx_lm
    from backend_cuda.cli import main, warm
    from backend_cuda.kv import positions
    warm.select_backend = lambda: backend_cuda.stats()["backend"]  # The emulator has no driver to find.
    positions.SMALLEST_CAPACITY = 32
    {action}
    print(json.dumps(backend_cuda.stats()))
"""
USE = """model, tokenizer = mlx_lm.load({model!r})
    for length in (1, 7, 21, 29):
        mlx_lm.generate(model, tokenizer, list(range(length)), max_tokens=8)
    chat = mlx_lm.models.cache.make_prompt_cache(model)
    for length in (5, 19):
        mlx_lm.generate(model, tokenizer, list(range(length)), max_tokens=3, prompt_cache=chat)
    mlx_lm.batch_generate(model, tokenizer, [[5, 6, 7], [8] * 6], max_tokens=[24, 20])"""


@pytest.mark.parametrize("kernels", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_copied_cache_compiles_nothing(kernels, tmp_path, monkeypatch):
    model = str(write_tiny_checkpoint(tmp_path / "model", bits=4))
    monkeypatch.delenv("MLX_PTX_CACHE_DIR", raising=False)
    variables = {"EDGE0_BACKEND": "cuda"} if kernels == "gpu" else {}

    def on_device(action, cache):
        source = DEVICE.format(emulated=kernels != "gpu", action=action)
        process = python(source, cwd=TESTS, **variables, EDGE0_CACHE_DIR=cache, PYTHONHASHSEED="random")
        return json.loads(process.stdout.splitlines()[-1])

    def files():
        return {path: path.stat().st_mtime_ns for path in copy.rglob("*") if path.is_file()}

    filled = on_device(f"assert main(['warm', {model!r}, '--context=40', '--batch=2']) == 0", tmp_path / "filled")
    copy = shutil.move(tmp_path / "filled", tmp_path / "autre appareil")
    before = files()
    used = on_device(USE.format(model=model), copy)
    assert filled["cache"]["compiles"] and set(used["cache"]) == {"hits"}
    assert used["step"]["replays"] and used["prompt"]["replays"] >= 6
    assert files() == before
    assert kernels != "gpu" or any(path.suffix == ".ptx" for path in before), "MLX's own kernels are elsewhere"


def test_warm_refuses_what_cannot_work(cpu, capsys):
    for arguments, cause in [(["--context=0"], "at least 1"), (["--batch=-1"], "at least 0"), ([], "needs EDGE0")]:
        assert main(["warm", "model", *arguments]) == 1
        assert cause in capsys.readouterr().err


def test_warm_names_what_edge0_lacks(cpu, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("backend_cuda.cli.warm.select_backend", lambda: "cuda")
    assert main(["warm", "--edge0", str(tmp_path / "absent")]) == 1
    assert ("cannot load the model" if find_spec("edge0") else "needs Edge0's package") in capsys.readouterr().err


def test_warm_stops_if_nothing_would_be_kept(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("backend_cuda.cli.warm.select_backend", lambda: "cuda")
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(tmp_path))
    tmp_path.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert main(["warm", "model"]) == 1
    assert "cannot use the cache" in capsys.readouterr().err
