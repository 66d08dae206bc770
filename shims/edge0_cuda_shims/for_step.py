"""Send the calls of mlx-lm's models to the engine, and tell it what would make a program stale."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.changes import on_deactivate
from edge0_cuda_shims.patch import Patch

_IN_PLACE = "setitem iadd isub imul itruediv ifloordiv imod imatmul ipow iand ior ixor ilshift irshift"


def _hook_model(kind: type) -> None:
    """``custom_model`` is what mlx-lm calls the model file that a checkpoint brings along."""
    module, call = kind.__module__, vars(kind).get("__call__")
    if not (call and kind.__name__ == "Model" and (module.startswith("mlx_lm.models.") or module == "custom_model")):
        return
    from backend_cuda.engine.dispatch import call_model

    @wraps(call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call_model(call, self, args, kwargs)

    kind.__call__ = __call__  # type: ignore[method-assign]
    on_deactivate(lambda: setattr(kind, "__call__", call))


def _init_subclass(original: Any) -> Any:
    """Hook the model classes that exist, and those to come."""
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
    from backend_cuda.kv.watches import ATTRIBUTE, expose_all, touch

    on_deactivate(expose_all)
    attribute = object.__getattribute__

    def get(self: Any, name: str) -> Any:
        if ATTRIBUTE in attribute(self, "__dict__"):
            touch(self, name, setting=False)
        return original(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        if ATTRIBUTE in attribute(self, "__dict__"):
            touch(self, name, setting=True)
        original(self, name, value)

    return put if original.__name__ == "__setattr__" else get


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
    Patch("mlx_lm.models.cache", "_BaseCache.__getattribute__", _reporting_access),
    Patch("mlx_lm.models.cache", "_BaseCache.__setattr__", _reporting_access),
]
