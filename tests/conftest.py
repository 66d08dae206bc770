"""Fixtures that run one test on each way of executing the backend."""

import os
import shutil
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

import backend_cuda
from backend_cuda.runtime import environment, machine, probe


@cache
def why_no_gpu():
    try:
        machine.check(probe.query_driver(), probe.installed())
    except backend_cuda.BackendError as error:
        return f"needs a GPU: {error.args[1]}"
    return None


def pytest_configure():
    backend_cuda.deactivate()
    os.environ.pop("EDGE0_BACKEND", None)
    if not why_no_gpu():  # MLX reads these once, and tests import it before any backend is active.
        os.environ.update(environment.defaults(probe.installed(), probe.query_driver()))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """On the CPU, ``mx.compile`` builds libraries there, and would load one that another worker is still writing."""
    with mock.patch.dict(os.environ, TMPDIR=str(tmp_path_factory.getbasetemp())):
        yield


@contextmanager
def running_on(name):
    if name.startswith("emulated"):
        if not why_no_gpu():
            pytest.skip("the GPU runs these kernels itself")
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        import emulator

        with emulator.emulating(emulator.TURING if name.endswith("75") else emulator.HOPPER):
            backend_cuda.reset_stats()
            yield name
        return
    backend_cuda.activate("cpu" if name == "reference" else "cuda")
    from backend_cuda.runtime import device

    device._describe.cache_clear()
    backend_cuda.reset_stats()
    try:
        with mock.patch.dict(os.environ, {"EDGE0_CUDA_ARCH": "75"} if name.endswith("75") else {}):
            yield name
    finally:
        backend_cuda.deactivate()


def _backend_fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("gpu")) for name in names])
    def fixture(request):
        with running_on(request.param) as name:
            yield name

    return fixture


cpu = _backend_fixture("reference")
gpu = _backend_fixture("gpu")
backend = _backend_fixture("reference", "gpu")
"""The two backends as users get them: lazy, so fit for mx.compile and derivatives."""
kernels = _backend_fixture("emulated", "emulated-sm75", "gpu", "gpu-sm75")
"""Every way to run the kernels."""
main_kernels = _backend_fixture("emulated", "gpu")
"""The same, less the path of sm_75."""
everywhere = _backend_fixture("reference", "emulated", "emulated-sm75", "gpu", "gpu-sm75")


@pytest.fixture
def uncompiled():
    """MLX would build each fused function for seconds, and on the CPU with a C++ compiler."""
    import mlx.core as mx

    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def small(uncompiled, monkeypatch):
    """Caches grow early."""
    monkeypatch.setattr("backend_cuda.kv.positions.SMALLEST_CAPACITY", 16)


@pytest.fixture
def twins(small):
    from twins import Twins

    return Twins
