"""``edge0-cuda demo`` and ``doctor``, and mlx-lm's own command."""

import io
import os
import re
import sys

import mlx.core as mx
import pytest
from processes import python, run
from tiny_checkpoint import write_tiny_checkpoint

import backend_cuda
from backend_cuda.cli import COMMANDS, main

SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("bits", [None, 4])
def test_demo_streams_an_answer_and_leaves_the_model_alone(backend, command, tmp_path, bits):
    folder = write_tiny_checkpoint(tmp_path / "Modèles d'été/петит 模型", bits)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, out, _ = command("demo", "--model", folder, "--prompt", "Où {est} $HOME?", "--max-tokens", 8)
    stats = backend_cuda.stats()
    assert status == 0
    assert re.search(
        rf"> Où {{est}} \$HOME\?\n\n.+\n\n[\d.]+ tok/s .* on the {stats['backend']} backend", out, re.DOTALL
    )
    assert stats["kernels" if backend == "gpu" else "reference"]
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_demo_takes_a_home_folder_and_ignores_a_stale_index(cpu, command, tmp_path, monkeypatch):
    folder = write_tiny_checkpoint(tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1-of-9.safetensors"}}')
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command("demo", "--model=~/model", "--max-tokens", 1)[0] == 0


FAULTS = {
    "no-tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "lacks tokenizer.json"),
    "no-shard": (lambda folder: (folder / SHARD).unlink(), f"lacks {SHARD}"),
    "no-weights": (lambda folder: [each.unlink() for each in folder.glob("*.safetensors")], "lacks model.safetensors"),
    "no-config": (lambda folder: (folder / "config.json").unlink(), "lacks config.json"),
    "cut-shard": (lambda folder: os.truncate(folder / SHARD, 50), ""),
    "empty-config": (lambda folder: (folder / "config.json").write_text("{}"), "model_type"),
    "trailing-comma": (lambda folder: (folder / "config.json").write_text('{"a": 1,}'), "config.json is not valid"),
    "byte-order-mark": (lambda folder: (folder / "tokenizer_config.json").write_text("{}", "utf-8-sig"), "BOM"),
    "unknown-model": (lambda folder: (folder / "config.json").write_text('{"model_type": "x1"}'), "x1"),
    "no-folder": (lambda folder: folder.rename(folder.with_name("other")), "no such folder"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_demo_names_what_is_wrong_with_a_model(cpu, command, tmp_path, name):
    spoil, cause = FAULTS[name]
    spoil(folder := write_tiny_checkpoint(tmp_path / "mon modèle"))
    status, _, error = command("demo", "--model", folder)
    assert status == 1
    assert f"cannot load the model '{folder}'" in error and cause in error


def test_demo_survives_an_ascii_terminal(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    folder = write_tiny_checkpoint(tmp_path / "model")
    assert main(["demo", f"--model={folder}", "--prompt=été", "--max-tokens=8"]) == 0
    assert b"> ?t?" in terminal.buffer.getvalue()


def test_demo_refuses_what_cannot_work(cpu, command, tmp_path):
    (write_tiny_checkpoint(tmp_path / "plain") / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for arguments, cause in [
        (["--model", "nobody/nothing"], "cannot load the model 'nobody/nothing'"),
        (["--model", write_tiny_checkpoint(tmp_path / "model [1]")], "square brackets"),
        (["--model", tmp_path / "plain", "--prompt", "模型"], "no tokens"),
        (["--max-tokens", 0], "at least 1"),
        (["--prompt", " "], "empty"),
    ]:
        status, _, error = command("demo", *arguments)
        assert status == 1 and cause in error


def test_doctor_describes_a_sound_installation(backend, command):
    status, out, _ = command("doctor")
    lines = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert status == 0
    assert f"mlx {mx.__version__}" in lines["versions"]
    assert "mlx.core.quantized_matmul" in lines["patched"] and "gated_delta_ops" in lines["patched"]
    assert lines["self-test"].startswith("passed") and "stock" not in lines["self-test"]
    assert backend != "gpu" or ("GiB" in lines["gpu"] and "CUDA" in lines["driver"])


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_doctor_notices_a_wrong_product(cpu, command, factor):
    sound = mx.gather_qmm
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "gather_qmm", lambda *arguments, **named: sound(*arguments, **named) * factor)
        status, _, error = command("doctor")
    assert status == 1 and "self-test is off" in error and "Fix:" in error


@pytest.mark.parametrize("name", ["doctor", "demo"])
@pytest.mark.parametrize("variables", [{}, {"EDGE0_BACKEND": "cuda"}, {"EDGE0_BACKEND": "gpu"}])
def test_without_a_gpu_commands_give_the_fix_and_no_traceback(name, variables):
    process = run(sys.executable, "-m", "backend_cuda.cli", name, status=1, CUDA_VISIBLE_DEVICES="", **variables)
    assert re.fullmatch(r"edge0-cuda: EDGE0_BACKEND=\w+: .+\. Fix: .+\n", process.stderr)
    assert name != "doctor" or "versions" in process.stdout


def test_help_needs_no_mlx():
    source = "import sys; sys.modules['mlx'] = None; from backend_cuda.cli import main; main(['--help'])"
    text = python(source, EDGE0_BACKEND="cuda").stdout
    assert all(name in text for name in COMMANDS)


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("EDGE0_TEST_MODEL"), reason="EDGE0_TEST_MODEL names no instruct model's folder")
def test_mlx_lm_s_own_command_writes_sense():
    arguments = ["--model", os.environ["EDGE0_TEST_MODEL"], "--prompt", "What is the capital of France?"]
    process = run(sys.executable, "-m", "mlx_lm.generate", *arguments, "--max-tokens", 24, EDGE0_BACKEND="cuda")
    assert "Paris" in process.stdout
