"""Defaults for the variables of MLX's CUDA backend."""

import os
import tempfile
from functools import cache

from backend_cuda.runtime import cache as disk


def defaults(mlx_version: str) -> dict[str, str]:
    """Return the variables to set before MLX first uses the GPU, less those that the user has set."""
    wanted = {
        # TF32 keeps 10 bits of each float32 operand. Metal keeps all 23.
        "MLX_ENABLE_TF32": "0",
        # MLX otherwise aborts once its graph cache has missed 800 times, as it does in any long-lived server.
        "MLX_ENABLE_CACHE_THRASHING_CHECK": "0",
    }
    if "MLX_PTX_CACHE_DIR" not in os.environ:
        # MLX's default is under /tmp, where another user could plant code.
        wanted["MLX_PTX_CACHE_DIR"] = str(disk.private_folder(f"mlx-{mlx_version}") or _scratch().name)
    return {name: value for name, value in wanted.items() if name not in os.environ}


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="edge0-cuda-")
