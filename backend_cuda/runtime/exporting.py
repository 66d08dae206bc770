"""Export MLX's own ops, never our kernels, so that the file suits any GPU, any shape and stock MLX."""

import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import replacement
from backend_cuda.runtime.replacement import Replacement

_threads: list[int] = []


def exporting() -> bool:
    """Say whether this thread is tracing a function that a program exports."""
    return threading.get_ident() in _threads


def with_stock_ops(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``fun``, in which every replaced op is the original."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        with replacement.LOCK:
            _threads.append(threading.get_ident())
            replacement.redirect(_diverted)
        try:
            return fun(*args, **kwargs)
        finally:
            with replacement.LOCK:
                _threads.remove(threading.get_ident())
                if not _threads:
                    replacement.redirect(lambda each: each.__wrapped__)

    return traced


def _diverted(function: Replacement) -> Callable[..., Any]:
    if function.__module__.startswith("backend_cuda.repairs."):  # These are made of MLX's own ops.
        return function.__wrapped__

    def call(*args: Any, **kwargs: Any) -> Any:
        # What takes no array is no op, and may return something that outlives the export, as mx.compile does.
        is_op = any(isinstance(each, mx.array) for each in (*args, *kwargs.values()))
        return (function.original if is_op and exporting() else function.__wrapped__)(*args, **kwargs)

    return call
