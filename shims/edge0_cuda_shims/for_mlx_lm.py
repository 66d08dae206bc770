"""What is replaced in mlx-lm: a loop, a sort and an attention that our kernels make needless."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _gated_delta_ops(original: Function) -> Function:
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


def _quantized_attention(original: Function) -> Function:
    """mlx-lm holds every score of a prompt in memory, and hides the attention from the step compiler."""
    import mlx.core as mx

    @wraps(original)
    def attention(
        queries: Any, q_keys: Any, q_values: Any, scale: float, mask: Any, group_size: int = 64, bits: int = 8
    ) -> Any:
        keys, values = (mx.dequantize(*each, group_size=group_size, bits=bits) for each in (q_keys, q_values))
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    return attention


class _Experts(threading.local):
    group_themselves = False


_experts = _Experts()


def _switch_glu(original: Function) -> Function:
    """Our ``gather_qmm`` groups rows by expert as it reads them, so sorting them first would only copy them twice."""
    from backend_cuda.runtime import device
    from backend_cuda.runtime.tracing import transforming

    @wraps(original)
    def __call__(self: Any, x: Any, indices: Any) -> Any:
        quantized = original.__globals__["QuantizedSwitchLinear"]
        ours = indices.size >= 64 and all(
            type(self[name]) is quantized for name in ("gate_proj", "up_proj", "down_proj")
        )
        _experts.group_themselves = bool(ours and device.target() and not transforming())
        try:
            return original(self, x, indices)
        finally:
            _experts.group_themselves = False

    return __call__


def _gather_sort(original: Function) -> Function:
    return lambda x, indices: (x, indices, None) if _experts.group_themselves else original(x, indices)


def _scatter_unsort(original: Function) -> Function:
    return lambda x, order, shape=None: x if order is None else original(x, order, shape)


_SWITCH = "mlx_lm.models.switch_layers"
PATCHES = [
    Patch("mlx_lm.models.gated_delta", "gated_delta_ops", _gated_delta_ops),
    Patch("mlx_lm.models.base", "quantized_scaled_dot_product_attention", _quantized_attention),
    Patch(_SWITCH, "SwitchGLU.__call__", _switch_glu),
    Patch(_SWITCH, "_gather_sort", _gather_sort),
    Patch(_SWITCH, "_scatter_unsort", _scatter_unsort),
]
