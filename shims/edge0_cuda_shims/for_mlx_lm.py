"""What is replaced in mlx-lm: the loops that it runs only because Metal is absent."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.patch import Patch


def _gated_delta_ops(original: Callable[..., Any]) -> Callable[..., Any]:
    import mlx.core as mx
    import mlx_lm._version

    from backend_cuda.ops import gated_delta

    state_follows_queries = mlx_lm._version.__version__ == "0.31.0"

    @wraps(original)
    def gated_delta_ops(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        if state is None:
            state = mx.zeros((len(q), *v.shape[2:], q.shape[3]), q.dtype if state_follows_queries else mx.float32)
        return gated_delta.gated_delta(q, k, v, g, beta, state, mask)

    return gated_delta_ops


PATCHES = [Patch("mlx_lm.models.gated_delta", "gated_delta_ops", _gated_delta_ops)]
