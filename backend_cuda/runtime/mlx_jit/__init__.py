"""Shorten the waits for MLX's JIT, by redirecting its library's calls of NVRTC and of the driver's loader."""

from functools import cache

from backend_cuda.runtime.mlx_jit import background, nvrtc, slots


def install() -> None:
    """Do nothing if the loaded MLX does not allow it."""
    if redirection := _of_nvrtc():
        redirection.apply()
        background.compiler.is_on = True


def remove() -> None:
    background.compiler.is_on = False
    if redirection := _of_nvrtc():
        redirection.undo()


@cache
def _of_nvrtc() -> slots.Redirection | None:
    return slots.of_mlx(nvrtc.PARAMETERS, nvrtc.functions)
