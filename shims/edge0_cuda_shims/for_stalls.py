"""Keep MLX's slow compiler off the paths that most programs take."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from backend_cuda.runtime import backend
from edge0_cuda_shims.changes import on_deactivate
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _save_beside_quick_jit(original: Function) -> Function:
    """Install the quick JIT, which takes the GIL while MLX holds the lock on its kernels.

    ``mx.save`` alone evaluates without releasing the GIL, so in another thread it would take the two in reverse.
    """
    if backend.active != "cuda" or os.environ.get("EDGE0_QUICK_JIT") == "0":
        return original
    import mlx.core as mx

    from backend_cuda.runtime import mlx_jit

    mlx_jit.install()
    on_deactivate(mlx_jit.remove)

    @wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        mx.eval(args, kwargs)
        return original(*args, **kwargs)

    return save


PATCHES = [Patch("mlx.core", "save", _save_beside_quick_jit)]
