"""Have threads generate in turns, a token each. Before 0.31.2, MLX crashes or computes wrongly if two run at once."""

import threading
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any

from edge0_cuda_shims.patch import Patch

Generating = Callable[..., Generator[Any, None, None]]
_turn = threading.RLock()


def _in_turns(original: Generating) -> Generating:
    import mlx.core as mx

    if hasattr(mx, "new_thread_local_stream"):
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


PATCHES = [Patch("mlx_lm.generate", name, _in_turns) for name in ("generate_step", "stream_generate")]
