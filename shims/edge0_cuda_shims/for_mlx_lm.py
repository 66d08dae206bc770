"""What is replaced in mlx-lm and in the copies of its modules: loops, a sort and an attention that we make needless."""

import sys
import threading
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _with_history(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any, steps: int) -> Any:
    """Return the states after each of the first ``steps`` tokens too. mlx-vlm's speculation goes back to them."""
    import mlx.core as mx

    from backend_cuda.ops import gated_delta

    outputs, states = [], []
    for t in range(q.shape[1]):
        at = slice(None), slice(t, t + 1)
        y, state = gated_delta.gated_delta(
            q[at], k[at], v[at], g[at], beta[at], state, None if mask is None else mask[at]
        )
        outputs.append(y)
        states.append(state)
    return mx.concatenate(outputs, axis=1), state, mx.stack(states, axis=1)[:, :steps]


def _gated_delta_ops(original: Function) -> Function:
    import mlx.core as mx

    from backend_cuda.ops import gated_delta
    from backend_cuda.runtime.exporting import exporting

    @wraps(original)
    def gated_delta_ops(
        q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None, state_steps: int | None = None
    ) -> Any:
        history = () if state_steps is None else (state_steps,)
        if exporting():
            return original(q, k, v, g, beta, state, mask, *history)
        state = mx.zeros((len(q), *v.shape[2:], q.shape[3])) if state is None else state
        return (_with_history if history else gated_delta.gated_delta)(q, k, v, g, beta, state, mask, *history)

    return gated_delta_ops


def _gated_delta_chunked(original: Function) -> Function:
    whole = _gated_delta_ops(original)

    @wraps(original)
    def gated_delta_chunked(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any = None, C: int = 0) -> Any:
        return whole(q, k, v, g, beta, state, mask)

    return gated_delta_chunked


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


def _is_fusable(queries: Any, mask: Any, sinks: Any) -> bool:
    """mlx-vlm also takes sinks for each query, and masks and sinks of a wider type than the queries."""
    import mlx.core as mx

    arrays = (each for each in (mask, sinks) if isinstance(each, mx.array))
    return (sinks is None or sinks.ndim == 1) and mx.result_type(queries, *arrays) == queries.dtype


def _quantized_attention(original: Function) -> Function:
    """mlx-lm holds every score of a prompt in memory, and hides the attention from the step compiler."""
    import mlx.core as mx

    @wraps(original)
    def attention(
        queries: Any,
        q_keys: Any,
        q_values: Any,
        scale: float,
        mask: Any,
        group_size: int = 64,
        bits: int = 8,
        sinks: Any = None,
    ) -> Any:
        if not _is_fusable(queries, mask, sinks):
            return original(
                queries, q_keys, q_values, scale, mask, group_size, bits, *([] if sinks is None else [sinks])
            )
        keys, values = (mx.dequantize(*each, group_size=group_size, bits=bits) for each in (q_keys, q_values))
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)

    return attention


class _Experts(threading.local):
    group_themselves = False


_experts = _Experts()


def _switch_glu(original: Function) -> Function:
    """Our ``gather_qmm`` groups rows by expert as it reads them, so sorting them first would only copy them twice."""
    from backend_cuda.runtime import device
    from backend_cuda.runtime.tracing import transforming

    quantized = sys.modules[original.__module__].QuantizedSwitchLinear

    @wraps(original)
    def __call__(self: Any, x: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
        ours = indices.size >= 64 and all(
            type(self[name]) is quantized for name in ("gate_proj", "up_proj", "down_proj")
        )
        _experts.group_themselves = bool(ours and device.target() and not transforming())
        try:
            return original(self, x, indices, *args, **kwargs)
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


def _in_one_product(original: Function) -> Function:
    """mlx-vlm cuts a product up by token or by tile, so that Metal's kernels round alike whatever the length."""

    @wraps(original)
    def linear(module: Any, x: Any) -> Any:
        return module(x)

    return linear


def in_copies(modules: Iterable[str], attribute: str, make: Function) -> list[Patch]:
    """Patch each of ``modules`` alike. Other packages than mlx-lm come in any version, so may lack the attribute."""
    return [Patch(module, attribute, make, optional=not module.startswith("mlx_lm.")) for module in modules]


def copies_of(module: str) -> list[str]:
    """Name one of mlx-lm's modules of layers, and its copies."""
    return [f"{models}.{module}" for models in ("mlx_lm.models", "mlx_vlm.models", "mlx_audio.lm.models")]


_QWEN, _SWITCH = "mlx_vlm.models.qwen3_5.gated_delta", copies_of("switch_layers")
PATCHES = [
    *in_copies([*copies_of("gated_delta"), _QWEN], "gated_delta_ops", _gated_delta_ops),
    Patch(_QWEN, "_gated_delta_with_states_ops", _gated_delta_ops, optional=True),
    Patch(_QWEN, "gated_delta_chunked", _gated_delta_chunked, optional=True),
    *(
        Patch("mlx_lm.models.gated_delta", f"gated_delta_kernel{end}", _gated_delta_kernel, optional=True)
        for end in ("", "_unpacked", "_xtree")
    ),
    *in_copies(copies_of("base"), "quantized_scaled_dot_product_attention", _quantized_attention),
    *in_copies(_SWITCH, "SwitchGLU.__call__", _switch_glu),
    *in_copies(_SWITCH, "_gather_sort", _gather_sort),
    *in_copies(_SWITCH, "_scatter_unsort", _scatter_unsort),
    Patch("mlx_vlm.models.switch_layers", "DECODE_BLOCK_SIZE", lambda _: 1, optional=True),
    *(
        Patch("mlx_vlm.models.linear", name, _in_one_product, optional=True)
        for name in ("native_batch_linear", "linear", "tiled_linear")
    ),
]
