"""Keep MLX's slow compiler off the paths that most programs take."""

import os
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from backend_cuda.runtime import backend
from edge0_cuda_shims.changes import on_deactivate
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]
_SAMPLERS = (
    *("mlx_lm.sample_utils", "mlx_vlm.sample_utils", "mlx_whisper.decoding", "mlx_audio.lm.sample_utils"),
    *("mlx_audio.stt.models.whisper.decoding", "mlx_audio.sts.models.moshi.utils.sampling"),
    "mlx_audio.tts.models.fish_qwen3_omni.fish_speech",
)
"""The modules whose compiled functions take a sampler's settings."""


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


def _compile(original: Function) -> Function:
    def compile(fun: Function, inputs: Any = None, outputs: Any = None, shapeless: bool = False) -> Any:
        if type(fun) is not FunctionType or fun.__module__ not in _SAMPLERS:
            return original(fun, inputs, outputs, shapeless)
        from backend_cuda.ops.sampling import without_baked_settings

        return without_baked_settings(fun, lambda each: original(each, inputs, outputs, shapeless))

    return compile


PATCHES = [Patch("mlx.core", "save", _save_beside_quick_jit), Patch("mlx.core", "compile", _compile)]
