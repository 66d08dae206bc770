"""Order the launches that share memory which MLX does not manage: a pool of experts, or a step's workspace."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx


class Turns:
    """MLX does not know that kernels share memory of ours. So they are queued at once, on one stream at a time.

    Hold ``lock`` around several turns to keep other threads' launches from coming between them.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._stream: Any = None
        self._last: list[mx.array] = []

    @contextmanager
    def __call__(self) -> Iterator[list[mx.array]]:
        """Queue the arrays that the caller adds to the list."""
        with self.lock:
            stream = mx.default_stream(mx.default_device())
            if self._last and stream != self._stream:
                mx.eval(self._last)
            yield (results := list[mx.array]())
            mx.async_eval(results)
            self._stream, self._last = stream, results or self._last


turn = Turns()
"""The process has one, because one launch may use the workspace and several pools."""


def lazy_view(array: mx.array) -> mx.array:
    """Return an array that is queued, in a form that an op on MLX's CPU stream may read.

    Such an op copies a queued array to the host at once, without waiting for the GPU. It does wait for a lazy one.
    """
    return mx.stop_gradient(array)
