"""What the patches of mlx-vlm's models share."""

from collections.abc import Callable
from typing import Any

from backend_cuda.runtime.versions import numbers
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]

_FIRST, _PAST = (0, 8, 6), (0, 9)
"""The versions whose models these patches fit. Another's keep their own code, and are compiled in smaller parts."""


def in_model(module: str, attribute: str, make: Function) -> Patch:
    """Return the patch of a module below ``mlx_vlm.models``."""

    def if_it_fits(original: Any) -> Any:
        from mlx_vlm.version import __version__

        return make(original) if _FIRST <= numbers(__version__) < _PAST else original

    return Patch(f"mlx_vlm.models.{module}", attribute, if_it_fits, optional=True)


def _compiles() -> bool:
    from backend_cuda.compiler.ir.graph import Unsupported
    from backend_cuda.engine.call import target

    try:
        target()
    except Unsupported:
        return False
    return True


def may_compile() -> bool:
    """Say whether a module that is called now could get a program of its own."""
    from backend_cuda.engine import nesting

    return not nesting.state.is_inside and _compiles()


def is_being_compiled() -> bool:
    """Say whether this is a trace, or the real call that may come before one."""
    from backend_cuda.compiler.frontend.opaque_ops import is_recording
    from backend_cuda.engine import nesting

    return is_recording() or (nesting.state.is_inside and _compiles())


def is_padded(cache: Any) -> bool:
    """Say whether a KV cache has a sequence that is padded on the left. No session ends for this."""
    from backend_cuda.kv.positions import fields_of

    padding = fields_of(cache).get("left_padding")
    return padding is not None and max(padding.tolist(), default=0) > 0
