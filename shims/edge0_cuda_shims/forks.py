"""Refuse MLX in a child that was forked after MLX loaded.

Neither a CUDA context nor MLX's worker threads survive a fork, so the child would crash or wait for ever. A child that
leaves MLX alone is unaffected.
"""

import os
import sys
from functools import cache
from typing import Any, NoReturn

from backend_cuda.runtime import backend

_READS = ("__init__", "__bool__", "__float__", "__int__", "__repr__", "item", "tolist")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise backend.BackendError(
        backend.active or "",
        "this process was forked after MLX was imported, and MLX does not survive a fork",
        "call multiprocessing.set_start_method('spawn'), or import MLX only in the child",
    )


def _disable_mlx() -> None:
    if not backend.active:
        return
    mx = sys.modules["mlx.core"]
    function = type(mx.add)
    for module in (mx, mx.fast, mx.random):
        vars(module).update({name: _refuse for name, value in vars(module).items() if type(value) is function})
    mx.eval = _refuse  # type: ignore[attr-defined]
    for name in _READS:
        setattr(mx.array, name, _refuse)


@cache
def watch() -> None:
    """Python cannot forget a fork handler, so register it once. It is idle while no backend is active."""
    os.register_at_fork(after_in_child=_disable_mlx)
