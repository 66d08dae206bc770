"""Check and select a backend around the import of ``mlx.core``."""

from types import ModuleType

from backend_cuda.runtime import backend, environment, probe
from edge0_cuda_shims import hook

_refusals: dict[str, backend.BackendError] = {}


def prepare(selected: str) -> None:
    """Run the checks that must precede MLX's load, which fails obscurely without a driver."""
    name = backend.parse(selected)
    if name in _refusals:  # Loading MLX's extension a second time would abort the process.
        raise _refusals[name]
    packages = probe.installed()
    if "mlx" in packages:
        probe.check_mlx(name, packages["mlx"])
    if name == "cuda":
        probe.check_cuda(probe.query_driver(), packages)
        for variable, value in environment.defaults(packages.get("mlx", "source")).items():
            hook.set_variable(variable, value)


def select(selected: str, mx: ModuleType) -> None:
    """Make ``selected`` the active backend of the loaded ``mlx.core``."""
    name = backend.parse(selected)
    if name == "cuda" and not mx.cuda.is_available():
        fix = "pip install '.[cuda12]' or '.[cuda13]' in the edge0-cuda checkout"
        raise _refusals.setdefault(name, backend.BackendError(name, "this build of MLX has no CUDA support", fix))
    before, wanted = mx.default_device(), mx.gpu if name == "cuda" else mx.cpu
    if before.type != wanted:
        mx.set_default_device(wanted)
        hook.on_deactivate(lambda: mx.set_default_device(before))
    backend.active = name
    hook.on_deactivate(lambda: setattr(backend, "active", None))
