"""Send the calls of modules to the engine, and tell it what would make a program stale."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

from edge0_cuda_shims.changes import on_deactivate
from edge0_cuda_shims.for_mlx_lm import copies_of
from edge0_cuda_shims.patch import Patch

_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod imatmul ipow iand ior ixor ilshift irshift"
_CONTAINERS = ("mlx.nn.layers.containers", "mlx.nn.layers.transformer")
"""MLX's other layers are too small to be compiled, so their calls are spared the hook."""


def _hook_model(kind: type) -> None:
    module, call = kind.__module__, vars(kind).get("__call__")
    if type(call) is not FunctionType or (module.startswith("mlx.nn.") and module not in _CONTAINERS):
        return
    from backend_cuda.engine.modules import call_module

    @wraps(call)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_module(call, self, args, kwargs)

    def unhook() -> None:
        """A method that the program has put there since, as Edge0's prerouter does, must stay."""
        if vars(kind).get("__call__") is __call__:
            kind.__call__ = call  # type: ignore[method-assign]

    kind.__call__ = __call__  # type: ignore[method-assign]
    on_deactivate(unhook)


def _init_subclass(original: Any) -> Any:
    """Hook the classes of modules that exist, and those to come."""
    from backend_cuda.kv import watches

    on_deactivate(watches.expose_all)
    base = original.__self__
    found, known = [base], set()
    while found:
        if (kind := found.pop()) not in known:
            known.add(kind)
            _hook_model(kind)
            found += kind.__subclasses__()

    def __init_subclass__(kind: Any, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)
        _hook_model(kind)

    return classmethod(__init_subclass__)


def _reporting_writes(original: Callable[..., Any]) -> Callable[..., Any]:
    from backend_cuda.engine.guard import writes
    from backend_cuda.experts import streamed

    on_deactivate(writes.distrust_all)

    def method(self: Any, *args: Any) -> Any:
        writes.written(self)
        streamed.forget(self)
        return original(self, *args)

    return method


def _reporting_access(original: Callable[..., Any]) -> Callable[..., Any]:
    from backend_cuda.kv import watches

    return watches.reporting(original, is_setter=original.__name__ == "__setattr__")


def _load_weights(original: Callable[..., Any]) -> Callable[..., Any]:
    from backend_cuda.compiler.weights import unview

    @wraps(original)
    def load_weights(self: Any, file_or_weights: Any, strict: bool = True) -> Any:
        result = original(self, file_or_weights, strict)
        if not isinstance(file_or_weights, str):
            unview([array for _, array in file_or_weights])
        return result

    return load_weights


PATCHES = [
    *(Patch("mlx.core", f"array.__{name}__", _reporting_writes) for name in _IN_PLACE.split()),
    Patch("mlx.nn.layers.base", "Module.__init_subclass__", _init_subclass),
    Patch("mlx.nn.layers.base", "Module.load_weights", _load_weights),
    *(
        Patch(module, f"_BaseCache.{name}", _reporting_access)
        for module in copies_of("cache")
        for name in ("__getattribute__", "__setattr__")
    ),
]
