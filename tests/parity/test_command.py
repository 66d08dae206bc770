"""``edge0-cuda parity``, and the files that it is given."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from processes import python
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tiny_checkpoint import write_tiny_checkpoint

from backend_cuda.cli import main
from backend_cuda.parity import cases, models, recording

WHOLE = recording.SHIPPED.read_bytes()


@pytest.fixture
def parity(cpu, capsys):
    def run(*arguments):
        status = main(["parity", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    with mx.stream(mx.cpu):
        yield run


@pytest.fixture
def few_cases(monkeypatch):
    chosen = [case for case in cases.op_cases() if "4bit-g64 bfloat16" in case.name]
    monkeypatch.setattr(cases, "op_cases", lambda: chosen)
    monkeypatch.setattr(models, "tiny_cases", list)


def test_record_needs_neither_cupy_nor_a_driver_and_ignores_the_backend(tmp_path, parity):
    path = tmp_path / "mon enregistrement é"
    python(
        f"""
        import sys
        sys.modules.update(cupy=None, cupy_backends=None)
        import backend_cuda.cli
        assert backend_cuda.cli.main(["parity", "record", "--cpu", {str(path)!r}]) == 0
        assert not any(backend_cuda.stats().values())
        """,
        EDGE0_BACKEND="cuda",
    )
    assert recording.read(path).origin["mlx"] == mx.__version__
    status, text = parity("check", path)
    assert status == 0
    assert (
        f"All {len(recording.read(recording.SHIPPED).cases)} cases passed: the cpu backend against MLX on cpu" in text
    )


def test_a_miss_is_shown_beside_its_tolerance(tmp_path, parity):
    shipped = recording.read(recording.SHIPPED)
    good, bad = [case for case in shipped.cases if case.name.startswith("quantized_matmul 2bit-g32")][:2]
    bad = replace(bad, outputs=[recording.Tensor.of(bad.outputs[0].data * 2)])
    recording.write(tmp_path / "r", replace(shipped, cases=[good, bad, replace(good, op="later_op")]))
    status, text = parity("check", tmp_path / "r")
    lines = text.splitlines()
    assert status == 1
    assert lines[2].split()[-2:] == ["3.0e-05", "ok"]
    assert lines[3].split()[-3:] == ["5.0e-01", "3.0e-05", "MISS"]
    assert "cannot run 'later_op'" in lines[4]
    assert "2 of 3 cases missed" in text


def _relabelled(path, **changes):
    with safe_open(recording.SHIPPED, "numpy") as file:
        save_file(load_file(recording.SHIPPED), path, file.metadata() | changes)


BAD_FILES = {
    "absent": (lambda path: None, "there is no file"),
    "folder": (lambda path: path.mkdir(), "there is no file"),
    "empty": (lambda path: path.touch(), "is damaged"),
    "text": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "not a safetensors file"),
    "cut-in-header": (lambda path: path.write_bytes(WHOLE[:1000]), "is damaged"),
    "cut-in-data": (lambda path: path.write_bytes(WHOLE[:-1]), "is damaged"),
    "line-ends-changed": (lambda path: path.write_bytes(WHOLE.replace(b"\n", b"\r\n")), "is damaged"),
    "bit-flipped": (lambda path: path.write_bytes(WHOLE[:-1] + bytes([WHOLE[-1] ^ 1])), "checksum"),
    "slack-raised": (lambda path: path.write_bytes(WHOLE.replace(b'slack\\":0', b'slack\\":9')), "checksum"),
    "called-metal": (lambda path: _relabelled(path, origin=json.dumps({"device": "metal"})), "checksum"),
    "foreign": (lambda path: save_file({"w": np.ones(3)}, path), "not a parity recording"),
    "weights": (
        lambda path: mx.save_safetensors(str(path), {"w": mx.ones(3, mx.bfloat16)}, {"format": "mlx"}),
        "not a parity recording",
    ),
    "future": (lambda path: _relabelled(path, version="2"), "format version 2"),
    "no-cases": (lambda path: recording.write(path, recording.Recording({}, [])), "holds no cases"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, parity, kind):
    make, fault = BAD_FILES[kind]
    make(path := tmp_path / "file.safetensors")
    status, text = parity("check", path)
    assert status == 1
    assert fault in text and str(path) in text


def test_no_damaged_byte_goes_unnoticed(tmp_path):
    for position in np.random.default_rng(0).integers(0, len(WHOLE) // 4, 40):
        (tmp_path / "r").write_bytes(WHOLE[:position] + bytes([WHOLE[position] ^ 4]) + WHOLE[position + 1 :])
        with pytest.raises(recording.ParityError):
            recording.read(tmp_path / "r")


def test_choosing_no_case_is_no_pass(parity):
    assert parity("check", "--only", "nvfp4 float16")[0] == 0
    assert parity("check", "--only", "7bit")[0] == 1
    assert "holds no checkpoint" in parity("check", "--model", ".")[1]


def test_record_overwrites_nothing(tmp_path, parity):
    (tmp_path / "model.safetensors").write_text("precious")
    assert "exists" in parity("record", tmp_path / "model.safetensors")[1]
    assert (tmp_path / "model.safetensors").read_text() == "precious"
    assert "there is no folder" in parity("record", tmp_path / "absent/file")[1]


def test_what_stock_mlx_lacks_is_left_out_and_named(tmp_path, capsys, few_cases, monkeypatch):
    def missing(*args, **named):
        raise RuntimeError("GatherQMM has no implementation")

    monkeypatch.setattr(mx, "gather_qmm", missing)
    monkeypatch.setenv("MLX_ENABLE_TF32", "0")
    with mx.stream(mx.cpu):
        assert main(["parity", "record", str(tmp_path / "r")]) == 0
    assert capsys.readouterr().out.count("left out gather_qmm") == 2
    assert {case.op for case in recording.read(tmp_path / "r").cases} == {"quantize", "dequantize", "quantized_matmul"}


def test_a_user_s_checkpoint(tmp_path, parity, few_cases, monkeypatch):
    folder, path = write_tiny_checkpoint(tmp_path / "mon modèle", bits=4), tmp_path / "r"
    assert "holds no model" in parity("record", path, "--model", tmp_path)[1]
    assert parity("record", path, "--model", folder)[0] == 0
    monkeypatch.setenv("EDGE0_BACKEND", "cpu")
    status, text = parity("check", path)
    assert status == 0 and "checkpoint mon modèle" in text

    moved = shutil.move(folder, tmp_path / "elsewhere")
    status, text = parity("check", path)
    assert status == 1 and "--model" in text
    assert parity("check", path, "--model", moved)[0] == 0
    other = write_tiny_checkpoint(tmp_path / "other", bits=8)
    assert "is not the checkpoint that was recorded" in parity("check", path, "--model", other)[1]
    (other / "config.json").write_text("null")
    assert f"cannot run the model '{other}'" in parity("record", tmp_path / "new", "--model", other)[1]
