"""Which versions of MLX and mlx-lm are taken, and the command that a refusal gives."""

import re
import shlex
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from oracle import exact, normal
from processes import python

from backend_cuda import BackendError
from backend_cuda.runtime import versions

ROOT = Path(__file__).parents[2]


def stack(mlx, mlx_lm, build="mlx-cuda-12"):
    return {"mlx": mlx, build: mlx, "mlx-lm": mlx_lm}


def refusal(packages):
    with pytest.raises(BackendError) as caught:
        versions.check("cuda", packages)
    _, cause, fix = caught.value.args
    return cause, *map(shlex.split, fix.split("`")[1].split("&&"))


@pytest.mark.parametrize(
    ("packages", "cause"),
    [
        (stack("0.30.6", "0.31.0"), "mlx 0.30.6 is not supported, and mlx-lm 0.31.0 is not supported"),
        (stack("0.32.1", "0.32.2"), "mlx 0.32.1 is not supported"),
        (stack("0.33.0.dev1", "0.32.2"), "mlx 0.33.0.dev1 is not supported"),
        (stack("0.32.5", "0.31.2"), "mlx-lm 0.31.2 is not supported"),
        (stack("0.32.5", "0.33.0"), "mlx-lm 0.33.0 is not supported"),
        (stack("0.32.2", "0.32.1"), "mlx-lm 0.32.1 needs mlx 0.32.3 or later, not 0.32.2"),
        (stack("0.32.5", "0.32.2") | {"mlx": "0.32.3"}, "mlx 0.32.3 does not match mlx-cuda-12 0.32.5"),
    ],
)
def test_one_command_mends_every_fault(packages, cause):
    said, remove, install = refusal(packages)
    assert said == cause and sys.executable in remove and sys.executable in install
    assert remove[-3:] == ["mlx", "mlx-lm", "mlx-cuda-12"]
    assert install[-2:] == ["mlx[cuda12]>=0.32.2,<0.33", "mlx-lm>=0.31.3,<0.33"]


@pytest.mark.parametrize(("build", "name"), [("mlx-cuda-13", "mlx[cuda13]"), ("mlx-cpu", "mlx[cpu]"), ("other", "mlx")])
def test_the_command_keeps_the_build_and_adds_no_package(build, name):
    assert refusal({"mlx": "0.30.6", build: "0.30.6"})[2][-1:] == [f"{name}>=0.32.2,<0.33"]


@pytest.mark.parametrize(("installer", "start"), [("pip", [sys.executable, "-m", "pip"]), ("uv", ["uv", "pip"])])
def test_the_command_is_the_installer_s(installer, start, tmp_path, monkeypatch):
    (record := tmp_path / "edge0_cuda-1.dist-info").mkdir()
    (record / "INSTALLER").write_text(installer + "\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert refusal({"mlx": "0.30.6"})[2][: len(start) + 1] == [*start, "install"]


@pytest.mark.parametrize("mlx", ["0.32.2", "0.32.3", "0.32.10"])
def test_supported_pairs(mlx):
    lms = ["0.31.3", "0.32.0", *["0.32.1", "0.32.2"] * (mlx != "0.32.2")]
    assert [each for each in lms if list(versions._faults(stack(mlx, each)))] == []


def test_every_extra_has_the_same_range():
    extras = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2]
    found = re.findall(r'"(mlx|mlx-lm)(?:\[\w+])?>=([\d.]+),<([\d.]+)"', extras)
    assert found == [(name, *ends) for name, ends in versions.RANGES.items()] * 3


def test_a_mac_records_on_a_version_that_is_refused_here(tmp_path):
    (record := tmp_path / "mlx-0.30.6.dist-info").mkdir()
    (record / "METADATA").write_text("Name: mlx\nVersion: 0.30.6\n")
    source = """
        from unittest import mock
        import backend_cuda
        from backend_cuda.cli import main

        assert main(["doctor"]) == 1
        backend_cuda.deactivate()
        with mock.patch("backend_cuda.parity.cases.op_cases", list):
            assert main(["parity", "record", "--cpu", "file"]) == 0
        """
    process = python(source, cwd=tmp_path, EDGE0_BACKEND="cpu")
    assert "mlx 0.30.6 is not supported" in process.stderr and "Wrote 4 of 4 cases" in process.stdout


def test_a_router_has_a_gradient_on_every_mlx_lm(backend, uncompiled):
    block = tiny_models.build("qwen3_moe").layers[-1].mlp
    x, direction = (normal((1, 3, 128), mx.float32, seed) for seed in range(2))

    def loss(x):
        return block(x).square().sum()

    step = 1e-3
    slope = (exact(loss(x + step * direction)) - exact(loss(x - step * direction))) / (2 * step)
    np.testing.assert_allclose(exact((mx.grad(loss)(x) * direction).sum()), slope, rtol=0.02)
