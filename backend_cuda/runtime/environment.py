"""What MLX's CUDA backend needs of its process: defaults for variables, and libraries."""

import ctypes
import os
import tempfile
from functools import cache
from importlib import util
from pathlib import Path

from backend_cuda.runtime import cache as disk
from backend_cuda.runtime import probe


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
    if "CUDA_PATH" not in os.environ and (home := _wheel_toolkit()):
        # MLX 0.30 looks for CUDA 13's headers only in a system toolkit.
        wanted["CUDA_HOME"] = str(home)
    return {name: value for name, value in wanted.items() if name not in os.environ}


def load_libraries() -> None:
    """Load the CUDA 13 libraries that MLX 0.30 links to. It looks for them in the folders of CUDA 12's wheels."""
    if probe.installed().get("mlx-cuda-13") and (home := _wheel_toolkit()):
        for library in (*home.glob("lib/libcublasLt.so.13"), *home.glob("lib/libnvrtc.so.13")):
            ctypes.CDLL(str(library))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="edge0-cuda-")


def _wheel_toolkit() -> Path | None:
    spec = util.find_spec("nvidia")
    homes = (Path(folder, "cu13") for folder in (spec and spec.submodule_search_locations) or ())
    return next((home for home in homes if (home / "include/cuda_fp16.h").exists()), None)
