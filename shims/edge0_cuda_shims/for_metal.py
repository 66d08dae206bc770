"""What is replaced for code that was written for a Mac. ``mx.metal.is_available()`` stays false."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

from backend_cuda.runtime import backend
from backend_cuda.runtime.replacement import Replacement
from edge0_cuda_shims.for_mlx_lm import copies_of, in_copies
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]
_SIMD_WIDTH = 32
"""mlx-lm's kernels deal a state's last axis out to a SIMD group, and silently drop any remainder."""


def _metal_kernel(original: Function) -> Function:
    @wraps(original)
    def metal_kernel(name: str, *args: Any, **kwargs: Any) -> Function:
        from backend_cuda.compiler.frontend import calls
        from backend_cuda.compiler.frontend.opaque_ops import is_recording
        from backend_cuda.metal import kernel
        from backend_cuda.runtime.exporting import exporting

        translated, by_mlx = kernel.metal_kernel(name, *args, **kwargs), original(name, *args, **kwargs)

        def launch(**call: Any) -> Any:  # Kernels are made at import, so they can outlive the backend.
            chosen = translated if backend.active == "cuda" and not exporting() else by_mlx
            return calls.custom_kernel(name, chosen, **call) if is_recording() else chosen(**call)

        return Replacement(launch, by_mlx)

    return metal_kernel


def _device_info(original: Function) -> Function:
    @wraps(original)
    def device_info(*args: Any, **kwargs: Any) -> dict[str, Any]:
        info = original(*args, **kwargs)
        if "total_memory" not in info:
            return info
        sizes = dict.fromkeys(
            ("memory_size", "max_recommended_working_set_size", "max_buffer_length"), info["total_memory"]
        )
        return {**sizes, "resource_limit": 2**31 - 1, **info}  # CUDA does not limit the number of buffers.

    return device_info


def _as_on_a_mac(module: str, name: str, factory: str, **arguments: bool) -> Patch:
    """Make the kernel ``name``, which ``factory`` leaves as ``None`` where there is no Metal."""

    def make(_none: None) -> Function:
        import mlx.core as mx

        function = getattr(sys.modules[module], factory)
        mac = SimpleNamespace(metal=SimpleNamespace(is_available=lambda: True), fast=mx.fast)
        names = function.__globals__ | {"mx": mac, "can_run_metal": mac.metal.is_available}
        return FunctionType(function.__code__, names, None, function.__defaults__)(**arguments)

    return Patch(module, name, make, optional=True)


def _launches_kernels() -> bool:
    """The step compiler fuses the plain ops, and could not see into a kernel."""
    from backend_cuda.compiler.frontend.opaque_ops import is_recording
    from backend_cuda.runtime import device
    from backend_cuda.runtime.exporting import exporting

    return bool(device.target()) and not is_recording() and not exporting()


def _traces_a_prompt(x: Any) -> bool:
    """Say whether a trace has more tokens than a step, along the second axis of ``x``. A loop over them stays whole."""
    from backend_cuda.compiler.frontend.kv_axis import true_shape
    from backend_cuda.compiler.frontend.opaque_ops import is_recording
    from backend_cuda.compiler.ir.graph import MAX_TOKENS

    return is_recording() and true_shape(x)[1] > MAX_TOKENS


def _ssm_attn(original: Any) -> Function:
    from backend_cuda.compiler.frontend import calls

    default_limit, default_step = original.__defaults__[1], original.__defaults__[-1]

    @wraps(original)
    def ssm_attn(
        x: Any,
        A_log: Any,
        B: Any,
        C: Any,
        D: Any,
        dt: Any,
        dt_bias: Any,
        state: Any = None,
        time_step_limit: Any = default_limit,
        mask: Any = None,
        lengths: Any = None,
        step: int = default_step,
    ) -> Any:
        arguments = x, A_log, B, C, D, dt, dt_bias, state, time_step_limit, mask, lengths, step
        if not _traces_a_prompt(x):
            return original(*arguments)
        one_output, new_state = original(x[:, :1], A_log, B[:, :1], C[:, :1], D, dt[:, :1], dt_bias, state)
        results = [(calls.spec_of(x)[0], one_output.dtype), calls.spec_of(new_state)]
        return tuple(calls.call_with("ssm_attn", original, arguments, results, any_length=True))

    return ssm_attn


def _ssm_update(original: Any) -> Function:
    from backend_cuda.metal.twin import with_derivatives

    kernel = original.__globals__["ssm_update_kernel"]

    @cache
    def step(limit: tuple[float, float]) -> Function:
        return with_derivatives(partial(kernel, time_step_limit=limit), partial(original, time_step_limit=limit))

    @wraps(original)
    def ssm_update(
        hidden_states: Any,
        A_log: Any,
        B: Any,
        C: Any,
        D: Any,
        dt: Any,
        dt_bias: Any,
        state: Any = None,
        time_step_limit: Any = original.__defaults__[1],
        mask: Any = None,
        lengths: Any = None,
    ) -> Any:
        arrays = hidden_states, A_log, B, C, D, dt, dt_bias, state
        if hidden_states.shape[1] == 1 and state is not None and B.shape[-1] % _SIMD_WIDTH == 0 and _launches_kernels():
            return step(tuple(time_step_limit))(*arrays)
        return original(*arrays, time_step_limit, mask, lengths)

    return ssm_update


def _wkv7(original: Any) -> Function:
    import mlx.core as mx

    from backend_cuda.compiler.frontend import calls
    from backend_cuda.metal.twin import with_derivatives
    from backend_cuda.runtime import device

    kernel = original.__globals__["wkv7_kernel"]
    scan = with_derivatives(kernel, partial(original, None))  # The layer serves only to make a missing state.

    def recurrence(arrays: list[Any]) -> Any:
        if arrays[0].shape[-1] % _SIMD_WIDTH or not _launches_kernels():
            return original(None, *arrays)
        return scan(*arrays)

    def results(arrays: list[Any]) -> list[calls.Spec]:
        """The plain ops may widen the state, and leave a last axis of length one on the output."""
        (shape, dtype), state = calls.spec_of(arrays[0]), arrays[-1]
        if device.target() and shape[-1] % _SIMD_WIDTH == 0:
            return [(shape, dtype), (state.shape, dtype)]
        one_output, new_state = original(None, *(each[:, :1] for each in arrays[:-1]), state)
        return [((*shape[:2], *one_output.shape[2:]), one_output.dtype), calls.spec_of(new_state)]

    @wraps(original)
    def _wkv7(self: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, state: Any) -> Any:
        batch, _, heads, size = r.shape
        if state is None:
            state = mx.zeros((batch, heads, size, size), r.dtype)
        arrays = [r, w, k, v, a, b, state]
        if _traces_a_prompt(r):
            return tuple(calls.opaque_call("wkv7", recurrence, arrays, results(arrays), any_length=True))
        return recurrence(arrays)

    return _wkv7


def _lstm_step(original: Any) -> Function:
    from backend_cuda.runtime.tracing import transforming

    kernel = original.__globals__["lstm_custom"]

    @wraps(original)
    def lstm_step(x: Any, h_in: Any, cell: Any, time_step: int) -> Any:
        # The kernel misplaces the rows of a batch, and has no derivatives.
        fits = len(x) == 1 and x.dtype == h_in.dtype == cell.dtype and _launches_kernels() and not transforming()
        return (kernel if fits else original)(x, h_in, cell, time_step)

    return lstm_step


_SSM = copies_of("ssm")
_RWKV = ("mlx_lm.models.rwkv7", "mlx_vlm.models.rwkv7.language")
_DELTA, _LOSSES = "mlx_lm.models.gated_delta", "mlx_lm.tuner.losses"
_DELTA_VARIANTS = {"": (False, False), "_masked": (True, False), "_vec": (False, True), "_vec_masked": (True, True)}

PATCHES = [
    Patch("mlx.core", "fast.metal_kernel", _metal_kernel),
    Patch("mlx.core", "device_info", _device_info),
    Patch("mlx.core", "metal.device_info", _device_info),
    *(_as_on_a_mac(module, "_ssm_kernel", "make_ssm_kernel") for module in _SSM),
    *in_copies(_SSM, "ssm_attn", _ssm_attn),
    *in_copies(_SSM, "ssm_update", _ssm_update),
    *(_as_on_a_mac(module, "_wkv7_kernel", "_make_wkv7_kernel") for module in _RWKV),
    *in_copies(_RWKV, "Rwkv7TimeMixing._wkv7", _wkv7),
    _as_on_a_mac("mlx_audio.sts.models.nemotron_reuse.mamba", "_scan_kernel", "_make_scan_kernel"),
    Patch("mlx_audio.codec.models.encodec.encodec", "lstm_fallback", _lstm_step, optional=True),
    *(
        _as_on_a_mac(_DELTA, f"_gated_delta_kernel{end}", "_make_gated_delta_kernel", has_mask=mask, vectorized=vector)
        for end, (mask, vector) in _DELTA_VARIANTS.items()
    ),
    _as_on_a_mac(_DELTA, "_gated_delta_kernel_xtree", "_make_gated_delta_kernel_xtree"),
    _as_on_a_mac(_DELTA, "_gated_delta_kernel_packed", "_make_gated_delta_packed_kernel"),
    *(
        _as_on_a_mac(_LOSSES, f"_{name}_kernel", f"_make_{name}_kernel")
        for name in ("kl_forward", "kl_backward", "js_forward", "js_backward")
    ),
]
