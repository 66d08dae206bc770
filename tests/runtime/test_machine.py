"""Which GPUs, drivers and CUDA packages are refused, and with what fix."""

import re
import shlex
import sys

import pytest

from backend_cuda import BackendError
from backend_cuda.runtime import jit, machine, probe

CUDA12 = {"mlx": "0.32.5", "mlx-cuda-12": "0.32.5", "cupy-cuda12x": "14.3.0", "cuda-bindings": "12.9.11"}
CUDA12 |= {"nvidia-cuda-nvrtc-cu12": "12.9.86", "nvidia-cudnn-cu12": "9.29.0"}
CUDA13 = {"mlx": "0.32.5", "mlx-cuda-13": "0.32.5", "cupy-cuda13x": "14.3.0", "cuda-bindings": "13.5.1"}
CUDA13 |= {"nvidia-cuda-nvrtc": "13.5.79", "nvidia-cudnn-cu13": "9.29.0"}
TORCH12 = {"torch": "2.10.0", "cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93"}
TORCH13 = {"torch": "2.14.1", "cuda-bindings": "13.5.1", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-cudnn-cu13": "9.24.0"}
SOURCE = {"mlx": "0.32.5", "cupy-cuda12x": "14.2.0"}


@pytest.fixture
def refusal(monkeypatch):
    def refusal(packages, cuda=(13, 0), arch=90):
        monkeypatch.setattr(probe, "installed", lambda names: {name: "1" for name in names if name in packages})
        monkeypatch.setattr(jit, "architectures", lambda: (75, 90, 121, 130))
        try:
            machine.check(probe.Driver(cuda, (probe.Gpu(arch, 40, 65536),)), packages)
        except BackendError as error:
            return error.args[1:]

    return refusal


def commands(fix):
    """Return what each command of a fix removes or installs."""
    words = map(shlex.split, fix.split("`")[1].split("&&"))
    plumbing = (sys.executable, "uv", "-m", "pip", "install", "uninstall", "-y", "--python")
    return [[word for word in each if word not in plumbing] for each in words]


@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120, 121, 130])
def test_machines_that_work(refusal, arch):
    working = [(CUDA12, (12, 4)), (CUDA12, (13, 0)), (CUDA13, (13, 0)), (CUDA13 | TORCH13, (13, 2))]
    working += [(CUDA12 | TORCH12, (12, 8)), (CUDA13 | TORCH12 | {"cupy-cuda13x": "14.2.0"}, (13, 0))]
    assert [refusal(packages, cuda, arch) for packages, cuda in working] == [None] * len(working)


@pytest.mark.parametrize("arch", [87, 103, 110])
def test_a_gpu_that_the_wheels_lack_needs_a_build_from_source(refusal, arch):
    cause, fix = refusal(CUDA13, arch=arch)
    assert f"no code for this GPU, which is sm_{arch}" in cause and "from its source" in fix
    assert commands(fix) == [["mlx", "mlx-cuda-13"]] and refusal(SOURCE, (12, 2), arch) is None


@pytest.mark.parametrize(
    ("packages", "machine", "cause", "fix"),
    [
        (CUDA12, {"arch": 70}, "sm_70", "T4"),
        (CUDA12, {"cuda": (12, 3)}, "too old: it supports CUDA 12.3", "550"),
        (SOURCE, {"cuda": (11, 8)}, "too old", "550"),
        (CUDA13, {"cuda": (12, 8)}, "too old for the CUDA 13 packages", r"580.*nvidia-cuda-nvrtc .*\[cuda12]"),
        ({"mlx": "0.32.5", "mlx-cpu": "0.32.5"}, {}, "CPU-only", r"mlx mlx-cpu .*\[cuda13]"),
        (CUDA12 | {"cupy-cuda13x": "14.2.0"}, {}, "are mixed", r"cupy-cuda12x cupy-cuda13x .*\[cuda13]"),
        ({"mlx": "0.32.5", "mlx-cuda-12": "0.32.5"}, {"cuda": (12, 8)}, "CuPy is not installed", r"\[cuda12]"),
        (CUDA13 | TORCH12, {}, "does not load with cuda-bindings 12.9.4", "cupy-cuda13x>=14,<14.3"),
        (CUDA13, {"arch": 140}, "NVRTC does not know this GPU", "--upgrade 'nvidia-cuda-nvrtc"),
        (CUDA12, {"arch": 140}, "NVRTC does not know this GPU", r"\[cuda13]"),
    ],
)
def test_a_refusal_has_the_cause_and_the_fix(refusal, packages, machine, cause, fix):
    said_cause, said_fix = refusal(packages, **machine)
    assert cause in said_cause and re.search(fix, said_fix)


def test_pytorch_for_cuda_13_beside_the_extra_cuda12(refusal):
    cause, fix = refusal(CUDA12 | TORCH13)
    removed, installed = commands(fix)
    assert "PyTorch" in cause and installed == [".[cuda13]", "torch"]
    assert {"mlx", "mlx-cuda-12", "cupy-cuda12x", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= set(removed)
    removed, ours, torch = commands(refusal(CUDA12 | TORCH13, (12, 8))[1])
    assert {"torch", "nvidia-cuda-nvrtc", "nvidia-cudnn-cu13"} <= set(removed)
    assert ours == [".[cuda12]"] and torch[0] == "torch" and torch[-1].endswith("/cpu")
