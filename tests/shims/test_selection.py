"""How a backend is selected, and refused. A stand-in answers for the driver, so no test here needs a GPU."""

import os
import sys
from pathlib import Path
from textwrap import dedent

import mlx.core as mx
import pytest
from processes import python, run

import backend_cuda

MACHINE = """
import ctypes, sys, types
from backend_cuda.runtime import machine
from backend_cuda.runtime import probe

def pretend(packages, cuda=12080, archs=(75,), status=0):
    def answering(function):
        return lambda out, *arguments: setattr(out._obj, "value", function(*arguments))

    def load(name, *arguments, real=ctypes.CDLL, **named):
        if name != "libcuda.so.1":
            return real(name, *arguments, **named)
        if cuda is None:
            raise OSError("cannot open shared object file")
        return types.SimpleNamespace(
            cuInit=lambda flags: status,
            cuDriverGetVersion=answering(lambda: cuda),
            cuDeviceGetCount=answering(lambda: len(archs)),
            cuDeviceGetAttribute=answering(
                lambda key, gpu: {75: archs[gpu] // 10, 76: archs[gpu] % 10, 16: 40, 18: 0, 97: 65536}[key]
            ),
        )

    ctypes.CDLL, probe.installed = load, lambda names=probe.PACKAGES: {
        name: packages[name] for name in names if name in packages
    }

def refusal(action=lambda: __import__("mlx.core")):
    import backend_cuda
    try:
        action()
    except backend_cuda.BackendError as error:
        return str(error)
    raise AssertionError("nothing was refused")
"""
CUDA12 = {"mlx": "0.32.2", "mlx-cuda-12": "0.32.2", "cupy-cuda12x": "14.2.0"}
CUDA13 = {"mlx": "0.32.5", "mlx-cuda-13": "0.32.5", "cupy-cuda13x": "14.2.0"}
PROVE = """
import backend_cuda, mlx.core as mx, mlx.nn as nn
mx.eval(nn.QuantizedLinear(64, 8)(mx.ones(64)))
stats = backend_cuda.stats()
print(stats["backend"], bool(stats["kernels"] or stats["reference"]))
"""
without_cuda = pytest.mark.skipif(mx.cuda.is_available(), reason="needs a build of MLX without CUDA")


def on_machine(source, **variables):
    return python(MACHINE + dedent(source), **variables).stdout


@pytest.mark.parametrize("variables", [{}, {"EDGE0_BACKEND": ""}, {"EDGE0_BACKEND": " MLX "}])
def test_unset_imports_and_patches_nothing(variables):
    source = """
        import sys, mlx.core as mx
        print([name for name in sys.modules if name.startswith(("backend_cuda", "edge0_cuda", "cupy"))])
        print(type(mx.quantized_matmul) is type(mx.matmul))
        """
    assert python(source, **variables).stdout.split() == ["[]", "True"]


@pytest.mark.parametrize("value", ["cuda", "cpu", "no such thing"])
def test_a_program_without_mlx_is_unaffected(value):
    source = """
        import json, os, sys
        print([name for name in sys.modules if name.startswith(("backend_cuda", "mlx", "cupy", "numpy", "ctypes"))])
        print(sorted(name for name in os.environ if name.startswith("MLX_")))
        """
    process = python(source, EDGE0_BACKEND=value)
    assert (process.stdout, process.stderr) == (python(source).stdout, "")
    assert process.stdout.startswith("[]")


@pytest.mark.parametrize(
    "first",
    [
        "import mlx.core",
        "import mlx.nn",
        "from mlx import core",
        "import backend_cuda.ops.matmul",
        "import importlib.util; importlib.util.find_spec('mlx.core')",
        "from mlx.core import gather_qmm; assert gather_qmm.__module__.startswith('backend_cuda')",
        "import threading; t = threading.Thread(target=__import__, args=['mlx.nn']); t.start(); t.join()",
        "import mlx_lm.models.gated_delta as m; assert m.gated_delta_ops.__wrapped__",
    ],
)
def test_the_variable_is_enough_in_any_import_order(first):
    assert python(first + PROVE, EDGE0_BACKEND="cpu").stdout == "cpu True\n"


def test_case_and_spaces_do_not_matter():
    assert python(PROVE, EDGE0_BACKEND="\tCpU \r").stdout == "cpu True\n"


@pytest.mark.gpu
def test_the_variable_selects_the_gpu():
    assert python(PROVE, EDGE0_BACKEND=" CUDA ").stdout == "cuda True\n"


@pytest.mark.parametrize("by_code", [False, True])
def test_child_processes_inherit_the_choice(tmp_path, by_code):
    """``activate`` imports MLX, which then does not survive a fork."""
    methods = ["spawn", "forkserver", *["fork"] * (not by_code)]
    script = tmp_path / "parent.py"
    script.write_text(
        dedent(f"""
        import multiprocessing, subprocess, sys

        if __name__ == "__main__":
            if {by_code}:
                __import__("backend_cuda").activate("cpu")
            for method in {methods}:
                child = multiprocessing.get_context(method).Process(target=exec, args=[{PROVE!r}, {{}}])
                child.start()
                child.join(120)
                child.kill()
            subprocess.run([sys.executable, "-c", {PROVE!r}])
        """)
    )
    process = run(sys.executable, script, **{} if by_code else {"EDGE0_BACKEND": "cpu"})
    assert process.stdout == "cpu True\n" * (len(methods) + 1)


def test_another_value_lists_the_choices():
    last = python("import mlx.core", status=1, EDGE0_BACKEND="gpu").stderr.splitlines()[-1]
    assert "EDGE0_BACKEND=gpu" in last and "cuda, cpu, mlx" in last
    with pytest.raises(backend_cuda.BackendError, match="cuda, cpu, mlx"):
        backend_cuda.activate("gpu")


REFUSALS = {
    "no-driver": (CUDA12, {"cuda": None}, "no NVIDIA driver", "EDGE0_BACKEND=cpu"),
    "no-gpu": (CUDA12, {"status": 100}, "no GPU is visible", "CUDA_VISIBLE_DEVICES"),
    "forked": (CUDA12, {"status": 3}, "CUDA error 3", "spawn"),
    "old-driver-for-13": (CUDA13, {}, "it supports CUDA 12.8", "'.[cuda12]'"),
    "old-mlx": (CUDA12 | {"mlx": "0.30.6", "mlx-cuda-12": "0.30.6"}, {}, "0.30.6 is not supported", "mlx[cuda12]>="),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_variable_the_cause_and_the_fix(name):
    packages, driver, cause, fix = REFUSALS[name]
    source = f"""
        pretend({packages}, **{driver})
        print(first := refusal())
        assert refusal(lambda: __import__("mlx.nn")) == first
        assert refusal(__import__("backend_cuda").activate) == first
        assert refusal() == first and "mlx.core" not in sys.modules
        """
    said_cause, said_fix = on_machine(source, EDGE0_BACKEND="cuda").split(" Fix: ")
    assert said_cause.startswith("EDGE0_BACKEND=cuda: ") and cause in said_cause
    assert fix in said_fix


def test_a_refusal_is_one_error_that_optional_imports_do_not_swallow():
    source = "pretend({}, cuda=None)\ntry:\n    import mlx.core\nexcept ImportError:\n    pass"
    assert python(MACHINE + source, status=1, EDGE0_BACKEND="cuda").stderr.count("Traceback") == 1


def test_the_real_driver_is_asked():
    last = python("import mlx.core", status=1, EDGE0_BACKEND="cuda", CUDA_VISIBLE_DEVICES="").stderr.splitlines()[-1]
    assert any(cause in last for cause in ("no NVIDIA driver", "no GPU is visible", "a Mac"))


def test_a_working_machine_is_accepted():
    source = f"""
        pretend({CUDA12}, cuda=13000, archs=(90, 75))
        machine.check(driver := probe.query_driver(), probe.installed())
        print(driver.cuda, [(gpu.arch, gpu.processors, gpu.shared_bytes) for gpu in driver.gpus])
        """
    assert on_machine(source) == "(13, 0) [(90, 40, 65536), (75, 40, 65536)]\n"


def test_a_mac_is_told_to_use_metal(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(backend_cuda.BackendError, match="unset EDGE0_BACKEND to run on Metal"):
        backend_cuda.activate("cuda")


@without_cuda
@pytest.mark.parametrize(("way_out", "outcome"), [("activate('cpu')", "cpu True\n"), ("deactivate()", "None False\n")])
def test_a_build_without_cuda_is_refused_after_it_loads_and_stays_usable(way_out, outcome, tmp_path):
    source = f"""
        import backend_cuda
        pretend({{"mlx": "0.32.5", "cupy": "14.2.0"}})
        assert "no CUDA support" in refusal(backend_cuda.activate) == refusal() == refusal(backend_cuda.activate)
        assert "no CUDA support" in refusal()
        backend_cuda.{way_out}
        """
    assert on_machine(dedent(source) + PROVE, EDGE0_BACKEND="cuda", EDGE0_CACHE_DIR=tmp_path) == outcome


def test_mlx_without_its_library_is_refused(tmp_path):
    (tmp_path / "mlx").mkdir()
    (tmp_path / "mlx/__init__.py").touch()
    (tmp_path / "mlx" / Path(mx.__file__).name).write_text("not a library")
    message = on_machine("assert refusal() == refusal(); print(refusal())", cwd=tmp_path, EDGE0_BACKEND="cpu")
    assert "MLX does not load" in message and "uninstall" in message


def test_a_refused_switch_leaves_the_earlier_backend():
    source = """
        import backend_cuda, mlx.core, os
        pretend({}, cuda=None)
        refusal(backend_cuda.activate)
        assert os.environ["EDGE0_BACKEND"] == "cpu"
        """
    assert on_machine(dedent(source) + PROVE, EDGE0_BACKEND="cpu") == "cpu True\n"


@pytest.mark.parametrize("imported", ["", "import mlx.core"])
def test_deactivate_undoes_the_variable_for_children_too(imported):
    source = f"{imported}\nimport backend_cuda, os\nbackend_cuda.deactivate()\nassert 'EDGE0_BACKEND' not in os.environ"
    assert python(source + PROVE, EDGE0_BACKEND="cpu").stdout == "None False\n"


def test_activate_reaches_what_is_imported_and_deactivate_restores_all_of_it():
    import edge0_cuda_shims
    import mlx.nn as nn
    from mlx_lm.models import gated_delta

    def state():
        return dict(vars(mx)), dict(vars(gated_delta)), dict(os.environ), list(sys.meta_path), mx.default_device()

    layer, before = nn.QuantizedLinear(64, 8), state()
    mx.eval(layer.parameters())
    for _ in range(2):
        try:
            backend_cuda.activate("cpu")
            backend_cuda.activate(" CPU")
            backend_cuda.reset_stats()
            layer(mx.ones(64))
            assert backend_cuda.stats()["reference"] == {"quantized_matmul": 1}
            patched = edge0_cuda_shims.patched()
            assert "mlx_lm.models.gated_delta.gated_delta_ops" in patched and len(patched) == len(set(patched))
        finally:
            backend_cuda.activate("mlx")
        assert state() == before
        assert backend_cuda.stats()["backend"] is None and not edge0_cuda_shims.patched()
