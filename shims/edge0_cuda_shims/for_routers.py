"""Let mlx-lm 0.31 train a mixture of experts.

MLX refuses a gradient for indices. From 0.32, mlx-lm's routers stop it at the experts that they pick. Before, they do
not, and each picks them with ``mx.argpartition``.
"""

from collections.abc import Callable
from typing import Any

from backend_cuda.runtime.versions import numbers
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _argpartition(original: Function) -> Function:
    import mlx.core as mx
    from mlx_lm._version import __version__

    def argpartition(*args: Any, **kwargs: Any) -> Any:
        return mx.stop_gradient(original(*args, **kwargs), stream=kwargs.get("stream"))

    return argpartition if numbers(__version__) < (0, 32) else original


PATCHES = [Patch("mlx_lm.models.base", "mx.argpartition", _argpartition)]
