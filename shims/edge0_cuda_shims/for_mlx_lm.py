"""What is replaced in mlx-lm: a loop, a sort and an attention that our kernels make needless."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _gated_delta_ops(original: Function) -> Function:
    import mlx.core as mx

    from backend_cuda.ops import gated_delta
    from backend_cuda.runtime.exporting import exporting

    @wraps(original)
    def gated_delta_ops(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        if exporting():
            return original(q, k, v, g, beta, state, mask)
        state = mx.zeros((len(q), *v.shape[2:], q.shape[3])) if state is None else state
        return gated_delta.gated_delta(q, k, v, g, beta, state, mask)

    return gated_delta_ops


def _gated_delta_kernel(original: Function) -> Function:
    """mlx-lm promises that its launchers agree bit for bit, so they all become ours."""
    from backend_cuda.ops import gated_delta
    from backend_cuda.runtime.exporting import exporting

    @wraps(original)
    def gated_delta_kernel(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any = None) -> Any:
        if exporting():
            return original(q, k, v, g, beta, state, mask)
        y, new_state = gated_delta.gated_delta(q, k, v, g, beta, state, mask)
        return [y, new_state.astype(state.dtype)]

    return gated_delta_kernel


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
    @wraps(original)
    def _gather_sort(x: Any, indices: Any) -> Any:
        return (x, indices, None) if _experts.group_themselves else original(x, indices)

    return _gather_sort


def _scatter_unsort(original: Function) -> Function:
    @wraps(original)
    def _scatter_unsort(x: Any, inv_order: Any, shape: Any = None) -> Any:
        return x if inv_order is None else original(x, inv_order, shape)

    return _scatter_unsort


_DELTA, _SWITCH = "mlx_lm.models.gated_delta", "mlx_lm.models.switch_layers"
PATCHES = [
    Patch(_DELTA, "gated_delta_ops", _gated_delta_ops),
    *(
        Patch(_DELTA, f"gated_delta_kernel{end}", _gated_delta_kernel, optional=True)
        for end in ("", "_unpacked", "_xtree")
    ),
    Patch("mlx_lm.models.base", "quantized_scaled_dot_product_attention", _quantized_attention),
    Patch(_SWITCH, "SwitchGLU.__call__", _switch_glu),
    Patch(_SWITCH, "_gather_sort", _gather_sort),
    Patch(_SWITCH, "_scatter_unsort", _scatter_unsort),
]
