"""Run unchanged MLX code on NVIDIA GPUs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from backend_cuda.runtime.backend import BackendError
from backend_cuda.runtime.counters import reset_stats, stats

__all__ = [
    "BackendError",
    "activate",
    "compile_step",
    "deactivate",
    "gated_mxfp8",
    "gated_mxfp8_vjp",
    "register_cache",
    "reset_stats",
    "stats",
]


def activate(backend: str = "cuda") -> None:
    """Do from code what ``EDGE0_BACKEND=backend`` does, here and in child processes."""
    import edge0_cuda_shims

    edge0_cuda_shims.activate(backend)


def compile_step(
    function: Callable[..., Any], *, watch: Sequence[Any] | None = None, ignore: Collection[str] = ()
) -> Callable[..., Any]:
    """Return a model or function whose recurring calls are traced, fused and replayed. A module needs no call.

    Arguments and results are trees of arrays, constants and caches. A change to
    anything that it reads traces it again, unless ``ignore`` names the attribute. ``watch`` lists objects that it
    reaches only through such attributes.
    """
    from backend_cuda.engine.dispatch import CompiledStep

    return CompiledStep(function, watch, ignore)


def register_cache(kind: type, like: str = "KVCache") -> None:
    """Let programs hold caches of this class, which keeps and updates the same fields as mlx-lm's class ``like``."""
    from backend_cuda.kv import adapters

    adapters.register(kind, like)


def deactivate() -> None:
    """Undo every patch, leaving stock MLX."""
    import edge0_cuda_shims

    edge0_cuda_shims.deactivate()


def gated_mxfp8(gate: Any, up: Any, activation: str = "swiglu", *, limit: float = 7.0) -> tuple[Any, Any]:
    """Return the codes and scales of ``mx.quantize(activation(gate, up), mode="mxfp8")``, in one pass.

    ``activation`` is ``"swiglu"``, ``"geglu"`` or ``"clamped_swiglu"``, which alone uses ``limit``. It is computed in
    float32 and rounded once to the inputs' type.
    """
    from backend_cuda.ops.gated_mxfp8 import quantized

    return quantized(activation, limit, gate, up)[0]


def gated_mxfp8_vjp(
    gate: Any, up: Any, cotangent: Any, activation: str = "swiglu", *, limit: float = 7.0
) -> list[tuple[Any, Any]]:
    """Return the MXFP8 codes and scales of the gradients of ``gate`` and ``up``, given that of the activation."""
    from backend_cuda.ops.gated_mxfp8 import quantized

    return quantized(activation, limit, gate, up, cotangent)
