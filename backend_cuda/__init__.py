"""Run unchanged MLX code on NVIDIA GPUs."""

from backend_cuda.runtime.backend import BackendError
from backend_cuda.runtime.counters import reset_stats, stats

__all__ = ["BackendError", "activate", "deactivate", "reset_stats", "stats"]


def activate(backend: str = "cuda") -> None:
    """Do from code what ``EDGE0_BACKEND=backend`` does, here and in child processes."""
    import edge0_cuda_shims

    edge0_cuda_shims.activate(backend)


def deactivate() -> None:
    """Undo every patch, leaving stock MLX."""
    import edge0_cuda_shims

    edge0_cuda_shims.deactivate()
