"""What is replaced for code that was written for a Mac. ``mx.metal.is_available()`` stays false."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

from backend_cuda.runtime import backend
from backend_cuda.runtime.replacement import Replacement
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]
_SIMD_WIDTH = 32
"""mlx-lm's kernels deal a state's last axis out to a SIMD group, and silently drop any remainder."""


def _metal_kernel(original: Function) -> Function:
    @wraps(original)
    def metal_kernel(*args: Any, **kwargs: Any) -> Function:
        from backend_cuda.metal import kernel
        from backend_cuda.runtime.exporting import exporting

        translated, by_mlx = kernel.metal_kernel(*args, **kwargs), original(*args, **kwargs)

        def launch(**call: Any) -> Any:  # Kernels are made at import, so they can outlive the backend.
            return (translated if backend.active == "cuda" and not exporting() else by_mlx)(**call)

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

    from backend_cuda.metal.twin import with_derivatives

    kernel = original.__globals__["wkv7_kernel"]
    scan = with_derivatives(kernel, partial(original, None))  # The layer serves only to make a missing state.

    @wraps(original)
    def _wkv7(self: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, state: Any) -> Any:
        batch, _, heads, size = r.shape
        if size % _SIMD_WIDTH or not _launches_kernels():
            return original(self, r, w, k, v, a, b, state)
        return scan(r, w, k, v, a, b, mx.zeros((batch, heads, size, size), r.dtype) if state is None else state)

    return _wkv7


_DELTA, _LOSSES = "mlx_lm.models.gated_delta", "mlx_lm.tuner.losses"
_DELTA_VARIANTS = {"": (False, False), "_masked": (True, False), "_vec": (False, True), "_vec_masked": (True, True)}

PATCHES = [
    Patch("mlx.core", "fast.metal_kernel", _metal_kernel),
    Patch("mlx.core", "device_info", _device_info),
    Patch("mlx.core", "metal.device_info", _device_info),
    _as_on_a_mac("mlx_lm.models.ssm", "_ssm_kernel", "make_ssm_kernel"),
    Patch("mlx_lm.models.ssm", "ssm_update", _ssm_update),
    _as_on_a_mac("mlx_lm.models.rwkv7", "_wkv7_kernel", "_make_wkv7_kernel"),
    Patch("mlx_lm.models.rwkv7", "Rwkv7TimeMixing._wkv7", _wkv7),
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
