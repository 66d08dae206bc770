"""Time this backend and stock MLX in one process, on the same weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import backend_cuda


def activate() -> None:
    """Keep the backend that ``EDGE0_BACKEND`` chose, or else take ``cuda``."""
    backend_cuda.activate(backend_cuda.stats()["backend"] or "cuda")


@contextmanager
def stock() -> Iterator[None]:
    """Undo every patch for a while, but keep MLX's settings, so that both sides get the same."""
    ours = backend_cuda.stats()["backend"]
    variables = {key: value for key, value in os.environ.items() if key.startswith(("MLX_", "CUDA_"))}
    backend_cuda.deactivate()
    os.environ.update(variables)
    try:
        yield
    finally:
        backend_cuda.activate(ours)
