"""Make threads safe on MLX before 0.31.2."""

import threading
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any

from backend_cuda.runtime import backend
from edge0_cuda_shims.patch import Patch

Generating = Callable[..., Generator[Any, None, None]]
_turn = threading.RLock()


def has_threads() -> bool:
    """Say whether MLX gives each thread its own streams."""
    import mlx.core as mx

    return hasattr(mx, "new_thread_local_stream")


def _on_any_thread(original: Callable[..., None]) -> Callable[..., None]:
    if backend.active != "cuda" or has_threads():
        return original
    import mlx.core as mx
    from cupy_backends.cuda.api import driver, runtime

    def evaluate(*trees: Any) -> None:
        if not driver.ctxGetCurrent():  # MLX takes a new thread to be on GPU 0 already, and can crash.
            runtime.setDevice(0)
        try:
            original(*trees)
        except RuntimeError:  # The next thread would submit the work so far, after its buffers had been freed.
            mx.synchronize()
            raise

    return evaluate


def _in_turns(original: Generating) -> Generating:
    """Have threads generate a token each. MLX crashes or computes wrongly if two run at once."""
    if has_threads():
        return original

    @wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        steps, turn = original(*args, **kwargs), _turn  # At exit, a generator can outlive this module's globals.
        try:
            while True:
                with turn:
                    step = next(steps, None)
                if step is None:
                    return
                yield step
        finally:
            with turn:  # Closing waits for the device.
                steps.close()

    return generate


PATCHES = [
    *(Patch("mlx.core", name, _on_any_thread) for name in ("eval", "async_eval")),
    *(Patch("mlx_lm.generate", name, _in_turns) for name in ("generate_step", "stream_generate")),
]
