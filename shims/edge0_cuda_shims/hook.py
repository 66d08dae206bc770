"""The import hook. It stays idle, with nothing heavy imported, until a package that has a shim is imported."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from edge0_cuda_shims.changes import any_made, deactivate, on_deactivate, set_variable

SHIMS = {
    "mlx": ("for_mlx", "for_repairs", "for_calls", "for_metal", "for_step", "for_streaming", "for_stalls"),
    "mlx_lm": (
        "for_mlx_lm",
        "for_metal",
        "for_step",
        "for_streaming",
        "for_routers",
        "for_architectures",
        "for_server",
        "for_drafts",
        "for_stalls",
    ),
    "mlx_vlm": (
        "for_mlx_lm",
        "for_metal",
        "for_step",
        "for_streaming",
        "for_stalls",
        "for_architectures",
        "for_mlx_vlm",
    ),
    "mlx_audio": ("for_mlx_lm", "for_metal", "for_step", "for_stalls", "for_whisper"),
    "mlx_whisper": ("for_stalls", "for_whisper"),
    "edge0": ("for_edge0",),
}
"""Foreign package -> the modules here that patch it.

Each has ``PATCHES``, a list of ``Patch``. It may have ``AROUND``, which maps a module's name to a function that
returns a context manager to hold while that module loads. They import MLX only inside functions.
"""

_OURS = tuple(f"backend_cuda.{name}" for name in ("tuning", "ops", "compiler", "experts", "kv", "engine", "repairs"))
"""MLX's patches import these packages' modules, so MLX must load before any of them is half imported."""


def _shims(name: str) -> list[ModuleType]:
    return [import_module(f"{__package__}.{shim}") for shim in SHIMS.get(name.partition(".")[0], ())]


def _apply(module: ModuleType) -> None:
    for shim in _shims(module.__name__):
        for patch in shim.PATCHES:
            if patch.module == module.__name__ and (undo := patch.apply(module)):
                on_deactivate(undo, f"{patch.module}.{patch.attribute}")


class _Loader:
    """Runs the real loader, then the patches."""

    def __init__(self, loader: Any, selected: str) -> None:
        self._loader, self._selected = loader, selected

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if spec.name != "mlx.core":
            return self._loader.create_module(spec)
        from edge0_cuda_shims import selection

        selection.prepare(self._selected)
        with selection.loading(self._selected):
            return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        from contextlib import ExitStack

        name = module.__name__
        if name in _OURS:
            import_module("mlx.core")
        with ExitStack() as stack:
            if name == "mlx.core":
                from edge0_cuda_shims import selection

                stack.enter_context(selection.loading(self._selected))
            for shim in _shims(name):
                if around := getattr(shim, "AROUND", {}).get(name):
                    stack.enter_context(around())
            self._loader.exec_module(module)
        if name == "mlx.core":
            selection.select(self._selected, module)
        _apply(module)


class _Finder:
    def __init__(self, selected: str) -> None:
        self.selected = selected

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        watched = (
            name in getattr(shim, "AROUND", ()) or any(patch.module == name for patch in shim.PATCHES)
            for shim in _shims(name)
        )
        if name not in _OURS and not any(watched):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec:
            spec.loader = _Loader(spec.loader, self.selected)  # type: ignore[assignment]
        return spec


def _watch(selected: str) -> None:
    finder = _Finder(selected)
    sys.meta_path.insert(0, finder)
    on_deactivate(lambda: sys.meta_path.remove(finder))


def start() -> None:
    """Wait for MLX to be imported. Python calls this at start-up, in a virtual environment twice."""
    if not any_made():
        _watch(os.environ["EDGE0_BACKEND"])
        on_deactivate(lambda: os.environ.pop("EDGE0_BACKEND", None))


def activate(selected: str) -> None:
    """Switch to a backend now, patching whatever is already imported. A refusal leaves the earlier choice in force."""
    from backend_cuda.runtime import backend
    from edge0_cuda_shims import selection

    selected = backend.parse(selected)
    if selected == backend.active:
        return
    if selected == "mlx":
        return deactivate()
    selection.check(selected)
    waiting = (each.selected.strip().lower() for each in sys.meta_path if isinstance(each, _Finder))
    if selected in waiting and "mlx.core" not in sys.modules:
        import_module("mlx.core")
        return
    deactivate()
    try:
        selection.prepare(selected)
        with selection.loading(selected):
            core = import_module("mlx.core")
        selection.select(selected, core)
        set_variable(backend.VARIABLE, selected)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in SHIMS and getattr(module, "__name__", None) == name:
                _apply(module)
        _watch(selected)
    except BaseException:
        deactivate()
        raise
