"""Check and select a backend around the import of ``mlx.core``."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from backend_cuda.runtime import backend, environment, machine, probe, teardown, versions
from edge0_cuda_shims import changes, forks

_refused: list[ModuleType] = []
"""An ``mlx.core`` that loaded and was then refused. Python forgets it, but loading it again aborts the process."""
_failures: list[backend.BackendError] = []
"""Why ``mlx.core`` failed to load. That too must not be tried again."""


def check(selected: str) -> None:
    """Raise the first reason why ``selected`` cannot run that shows without loading MLX. Change nothing."""
    if _failures:
        raise _failures[0]
    name, packages = backend.parse(selected), probe.installed()
    versions.check(name, packages)
    if name == "cuda":
        machine.check(probe.query_driver(), packages)
    if mx := _refused[0] if _refused else sys.modules.get("mlx.core"):
        _check_build(name, mx)


def prepare(selected: str) -> None:
    """Do what must precede MLX's load, which fails obscurely without a driver."""
    check(selected)
    if backend.parse(selected) == "cuda":
        for variable, value in environment.defaults(probe.installed(), probe.query_driver()).items():
            changes.set_variable(variable, value)


@contextmanager
def loading(selected: str) -> Iterator[None]:
    """Report a missing part of MLX as a refusal: programs catch ``ImportError`` and carry on without MLX."""
    try:
        yield
    except ImportError as error:
        name, packages = backend.parse(selected), probe.installed()
        fix = versions.reinstall(packages) if packages.keys() & versions.MLX_BUILDS else _install(name)
        failure = backend.BackendError(name, f"MLX does not load ({error})", fix)
        if not isinstance(error, ModuleNotFoundError):
            _failures.append(failure)
        raise failure from None


def select(selected: str, mx: ModuleType) -> None:
    """Make ``selected`` the active backend of the loaded ``mlx.core``."""
    name = backend.parse(selected)
    try:
        _check_build(name, mx)
    except backend.BackendError:
        _refused.append(mx)
        changes.on_deactivate(_release)
        raise
    before, wanted = mx.default_device(), mx.gpu if name == "cuda" else mx.cpu
    if before.type != wanted:
        mx.set_default_device(wanted)
        changes.on_deactivate(lambda: mx.set_default_device(before))
    backend.active = name
    changes.on_deactivate(lambda: setattr(backend, "active", None))
    forks.watch()
    if name == "cuda":
        teardown.guard(mx.__version__)


def _check_build(name: str, mx: ModuleType) -> None:
    if name == "cuda" and not mx.cuda.is_available():
        raise backend.BackendError(name, "this build of MLX has no CUDA support", _install(name))


def _release() -> None:
    sys.modules["mlx.core"] = vars(sys.modules["mlx"])["core"] = _refused.pop()


def _install(name: str) -> str:
    extras = "'.[cuda12]' or '.[cuda13]'" if name == "cuda" else "'.[cpu]'"
    return f"in a new virtual environment, pip install {extras} in the edge0-cuda checkout"
