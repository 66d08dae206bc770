"""Get past Edge0's backend selector, which accepts only ``mlx``."""

import builtins
import os
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from backend_cuda.runtime import backend
from edge0_cuda_shims.for_edge0.surface import unknown

MODULE = "edge0.backends"


@contextmanager
def reading_mlx(required: Iterable[str]) -> Iterator[None]:
    """Give the selector, while it loads, an ``os`` of its own. Other modules, threads and children see no change."""
    root = Path(sys.modules["edge0"].__path__[0]).parent
    for name in required:
        path = root.joinpath(*name.split("."))
        if not (path.is_dir() or path.with_suffix(".py").exists()):
            raise unknown(f"it has no module {name}")
    environ = ChainMap({backend.VARIABLE: "mlx"}, os.environ)
    private_os = SimpleNamespace(**{**vars(os), "environ": environ, "getenv": environ.get})

    def private_import(name: str, *args: Any, **kwargs: Any) -> Any:
        return private_os if name == "os" else __import__(name, *args, **kwargs)

    namespace = vars(sys.modules[MODULE])
    namespace["__builtins__"] = {**vars(builtins), "__import__": private_import}
    yield
    namespace["__builtins__"] = vars(builtins)
    if namespace.get("os") is private_os:
        namespace["os"] = os


def renamed(original: Any) -> Any:
    """Return Edge0's handle to its backend, naming this one."""
    handle = copy(original)
    handle.name, handle.description = backend.active, "MLX with edge0-cuda"
    return handle
