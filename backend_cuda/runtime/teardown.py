"""Keep MLX before 0.32.5 from crashing as the process exits.

After Python has ended, MLX tells its worker thread to stop and does not wait for it. That thread then destroys a CUDA
stream while the main one shuts CUDA down. Nothing outside MLX can join it, so the main thread pauses in between.
"""

import ctypes
from functools import cache

from backend_cuda.runtime import versions

_MENDED_IN = (0, 32, 5)
_PAUSE_US = 50_000


@cache
def guard(mlx_version: str) -> None:
    """Call this once CUDA has started: C's exit handlers run last first, and all after MLX's signal to its thread."""
    if versions.numbers(mlx_version) < _MENDED_IN:
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(_PAUSE_US), None)
