"""What becomes a launch of its own in a compiled step, although MLX's exporter cannot list it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from backend_cuda.runtime.replacement import Replacement
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]

_COLLECTIVES = ("all_sum", "all_max", "all_min", "all_gather", "sum_scatter", "send", "recv", "recv_like")
_UNLISTED = ("qqmm", "gather_qqmm", "to_fp8", "from_fp8", "logcumsumexp", "segmented_mm")


def _collective(name: str, original: Function) -> Function:
    def collective(*args: Any, **kwargs: Any) -> Any:
        from backend_cuda.compiler import collectives

        return collectives.call(name, original, *args, **kwargs)

    return collective


def _unlisted(name: str, original: Function) -> Function:
    from backend_cuda.compiler.frontend import calls
    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    by_mlx = original
    while type(by_mlx) is Replacement:
        by_mlx = by_mlx.original

    def op(*args: Any, **kwargs: Any) -> Any:
        if not is_recording():
            return original(*args, **kwargs)
        spec = calls.spec_of(by_mlx(*args, **kwargs))
        return calls.opaque_call(name, *calls.bind(original, args, kwargs), [spec], any_length=True)[0]

    return op


def _cuda_kernel(original: Function) -> Function:
    def cuda_kernel(name: str, *args: Any, **kwargs: Any) -> Function:
        from backend_cuda.compiler.frontend import calls
        from backend_cuda.compiler.frontend.opaque_ops import is_recording

        kernel = original(name, *args, **kwargs)

        def launch(**call: Any) -> Any:
            return calls.custom_kernel(name, kernel, **call) if is_recording() else kernel(**call)

        return Replacement(launch, kernel)

    return cuda_kernel


PATCHES = [
    *(Patch("mlx.core", f"distributed.{name}", partial(_collective, name)) for name in _COLLECTIVES),
    *(Patch("mlx.core", name, partial(_unlisted, name)) for name in _UNLISTED),
    Patch("mlx.core", "fast.cuda_kernel", _cuda_kernel),
]
