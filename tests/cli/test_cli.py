"""``edge0-cuda demo`` and ``doctor``, and mlx-lm's own command."""

import io
import json
import os
import re
import subprocess
import sys
from unittest import mock

import mlx.core as mx
import pytest
from processes import environment, python, run
from tiny_checkpoint import CONFIG, write_tiny_checkpoint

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


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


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
    "null-config": (lambda folder: (folder / "config.json").write_text("null"), "config.json holds null"),
    "list": (lambda folder: (folder / "generation_config.json").write_text("[1]"), "generation_config.json holds [1]"),
    "wrong-type": (
        lambda folder: configure(folder, hidden_size="64"),
        'gives hidden_size as "64", where a whole number',
    ),
    "zero": (lambda folder: configure(folder, num_attention_heads=0), "ZeroDivisionError"),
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
    (write_tiny_checkpoint(tmp_path / "broken") / "chat_template.jinja").write_text("{% if %}")
    for arguments, cause in [
        (["--model", tmp_path / "broken"], "cannot apply the chat template"),
        (["--prompt", os.fsdecode(b"caf\xe9")], "encoding"),
        (["--model", "nobody/nothing"], "cannot load the model 'nobody/nothing'"),
        (["--model", write_tiny_checkpoint(tmp_path / "model [1]")], "square brackets"),
        (["--model", tmp_path / "plain", "--prompt", "模型"], "no tokens"),
        (["--max-tokens", 0], "at least 1"),
        (["--prompt", " "], "empty"),
    ]:
        status, _, error = command("demo", *arguments)
        assert status == 1 and cause in error


@pytest.mark.parametrize("name", [["demo", "--model"], ["bench"]])
def test_a_model_that_fails_later_is_named(cpu, command, tmp_path, monkeypatch, name):
    monkeypatch.setattr("mlx_lm.models.llama.Model.__call__", lambda *arguments, **named: 1 / 0)
    status, _, error = command(*name, write_tiny_checkpoint(tmp_path / "model"))
    assert status == 1 and f"cannot run the model '{tmp_path}/model': ZeroDivisionError" in error


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"{start} ~typo/x" for start in ("demo --model", "bench", "bench --json", "bench --chart", "checkpoint 8b")),
        *(f"parity {start} ~typo/x" for start in ("check", "record", "check --model", "record new --model")),
    ],
)
def test_a_mistyped_home_folder(cpu, command, arguments):
    assert command(*arguments.split())[::2] == (1, "edge0-cuda: ~typo is no home folder. Did you mean ~/typo/x?\n")


def test_bench_checks_its_files_before_it_measures(cpu, command, tmp_path):
    for option, name, cause in [
        ("--json", "a/b", "no folder"),
        ("--json", "", "cannot write"),
        ("--chart", "a.txt", "--chart"),
    ]:
        status, out, error = command("bench", option, tmp_path / name)
        assert (status, out) == (1, "") and cause in error


@pytest.mark.parametrize(
    ("variable", "value"),
    [("EDGE0_CACHE_DIR", "~typo/x"), ("EDGE0_VRAM_GB", "8,5"), ("EDGE0_HOST_GB", "lots"), ("EDGE0_CUDA_ARCH", "7.5")],
)
def test_doctor_names_a_bad_variable(backend, command, monkeypatch, variable, value):
    if variable == "EDGE0_CUDA_ARCH" and backend != "gpu":
        pytest.skip("only the GPU reads it")
    with monkeypatch.context() as patch:
        patch.setenv(variable, value)
        status, _, error = command("doctor")
    assert status == 1 and variable in error and value in error and error.count("Fix:") == 1


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (KeyboardInterrupt(), 130, ""),
        (OSError(28, "No space left on device"), 1, "No space left"),
        (RuntimeError("cudaMallocAsync(&data, size, stream) failed: out of memory"), 1, "smaller model"),
        (ModuleNotFoundError("No module named 'mlx_lm'", name="mlx_lm"), 1, "with the extra"),
    ],
)
def test_mishaps_end_in_a_message(command, monkeypatch, error, status, said):
    monkeypatch.setattr("backend_cuda.cli.doctor.run", mock.Mock(side_effect=error))
    found, _, message = command("doctor")
    assert found == status and said in message


def test_a_bug_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr("backend_cuda.cli.doctor.run", lambda args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command("doctor")


def test_a_reader_that_leaves_early_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "backend_cuda.cli", "doctor"]
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment())
    assert (process.returncode, process.stderr) == (141, b"")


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
