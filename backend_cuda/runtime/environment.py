"""Defaults for the variables of MLX's CUDA backend."""

import os

from backend_cuda.runtime import mlx_cache, probe

_CACHE = "MLX_PTX_CACHE_DIR"
_DEFAULTS = {
    # TF32 keeps 10 bits of each float32 operand. Metal keeps all 23.
    "MLX_ENABLE_TF32": "0",
    # MLX otherwise aborts once its graph cache has missed 800 times, as it does in any long-lived server.
    "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
}


def defaults(packages: dict[str, str], driver: probe.Driver) -> dict[str, str]:
    """Return the variables to set before MLX first uses the GPU, less those that the user has set."""
    wanted = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    if _CACHE not in os.environ or mlx_cache.is_slot(os.environ[_CACHE]):
        wanted[_CACHE] = str(mlx_cache.folder(packages, driver.gpus))
    return wanted
