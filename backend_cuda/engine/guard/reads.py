"""Find the Python objects that a running step can have read, and give them to a guard.

Code gets at an object only through a global, a closure, an attribute or a container. So this starts from the roots, and
enters an attribute once an instruction that names it is about to run. Each object is thus watched before the step can
change it, and what no instruction names costs nothing.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.compiler.ir.graph import Unsupported
from backend_cuda.engine.guard import purity
from backend_cuda.engine.guard.snapshot import Guard, own_dict
from backend_cuda.kv import layers

MAX_ITEMS = 1 << 15
"""In the containers that a step reads. Checking more would take longer than compiling saves."""

_NUMPY_BYTES_PER_ITEM = 64
_UNFOLLOWED = ("backend_cuda", "edge0_cuda_shims", "abc", "typing")
"""Packages whose state changes no result."""
_MODEL_CODE = "edge0_cuda_shims.for_mlx_vlm.programs"
"""It reads a model's attributes in the model's place."""
_REFLECTION = frozenset(
    f"__{name}__"
    for name in "dict getattribute setattr delattr getstate reduce reduce_ex globals closure subclasses".split()  # noqa: SIM905
)
"""These reach attributes without naming them."""
_ADDED_ON_DEMAND = ("__slotnames__", "__annotations__", "__warningregistry__")


def is_followed(module: Any) -> bool:
    return module == _MODEL_CODE or str(module).partition(".")[0] not in _UNFOLLOWED


def layer_class() -> Any:
    """Return ``nn.Module``, whose package imports this one as it loads."""
    from mlx.nn import Module

    return Module


class Reads:
    """Fills ``guard``. Its methods raise ``Unsupported`` on reaching what no guard can watch."""

    def __init__(self, ignore: Collection[str]) -> None:
        self.guard = Guard()
        self.codes: set[CodeType] = set()
        """The code of every function that was reached or has run."""
        self.entries: set[CodeType] = set()
        """The code that ours hands over to: that of the roots, and of what our wrappers wrap."""
        self.arrays: list[Any] = []
        self._ignore, self._items = frozenset((*ignore, *_ADDED_ON_DEMAND)), 0
        self._used: set[Hashable] = set()
        self._waiting = defaultdict[Hashable, list[Any]](list)
        self._seen: dict[Any, Any] = {}
        ignored, used = self._ignore, self._used  # The guard outlives this object, and must not hold it.
        self._is_kept = lambda key: key not in ignored
        self._is_named = used.__contains__
        self._is_named_or_special = lambda key: key in used or (_is_special(key) and key not in ignored)

    def attribute(self, name: str) -> None:
        if name in _REFLECTION:
            raise Unsupported(f"the step uses {name}")
        if name not in self._ignore:
            self._use(name)

    def cell(self, name: str) -> None:
        self._use(("cell", name))

    def call(self, code: CodeType) -> None:
        if code not in self.codes:
            if set(code.co_freevars) - {"__class__"}:
                raise Unsupported(f"the step calls {code.co_name}, whose closure is hidden")
            self._add_code(code)
        self._use(code)

    def variable(self, space: dict[str, Any], name: str, enter: bool = True) -> None:
        """Note a global, or any other single entry."""
        if (id(space), name) not in self._seen and name not in self._ignore:
            self._seen[id(space), name] = space
            value = self.guard.watch_entry(space, name)
            self.reach(value if enter else None)

    def module(self, name: str) -> None:
        """Note an import, which may give the module or any package above it."""
        while name:
            self.variable(sys.modules, name)
            name = name.rpartition(".")[0]

    def _use(self, key: Hashable) -> None:
        if key not in self._used:
            self._used.add(key)
            self.reach(*self._waiting.pop(key, ()))

    def hand_over(self, *callables: Any) -> list[Any]:
        """Note the entries of what our code will call, and return it."""
        for item in callables:
            while type(item) in (MethodType, partial):
                item = item.func if type(item) is partial else item.__func__
            function = item if type(item) is FunctionType else getattr(type(item), "__call__", None)  # noqa: B004
            if type(function) is FunctionType:
                self.entries.add(function.__code__)
        return list(callables)

    def reach(self, *items: Any) -> None:
        stack = list(items)
        while stack:
            if id(item := stack.pop()) not in self._seen:
                self._seen[id(item)] = item
                stack += self._visit(item)

    def _once_used(self, pairs: Iterable[tuple[Hashable, Any]]) -> list[Any]:
        """Return the values whose keys are in use, and keep the others until theirs are."""
        ready: list[Any] = []
        for key, value in pairs:
            (ready if key in self._used else self._waiting[key]).append(value)
        return ready

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise Unsupported(f"the step reads containers of over {MAX_ITEMS:,} items")

    def _visit(self, item: Any) -> Iterable[Any]:
        """Watch one object, and return those that it leads to now."""
        kind = type(item)
        if kind is FunctionType:
            return self._visit_function(item)
        if issubclass(kind, type):
            return self._visit_class(item)
        if issubclass(kind, ModuleType):
            return self._visit_module(item)
        if kind in purity.FUNCTIONS:
            if kind is BuiltinFunctionType and not isinstance(item.__self__, ModuleType | None):
                return [item.__self__]
            return _require(purity.is_pure(item), "calls", item)
        if not is_followed(kind.__module__):
            return self.hand_over(*(getattr(item, name, None) for name in ("__wrapped__", "original")))
        if kind in (WrapperDescriptorType, MethodWrapperType) and item.__name__ in _REFLECTION:
            self.attribute(item.__name__)
        if purity.is_immutable(kind):
            return ()
        return self._visit_instance(item, kind)

    def _visit_module(self, module: ModuleType) -> Iterable[Any]:
        if not is_followed(module.__name__):
            return ()
        self._count(len(vars(module)))
        fallback = vars(module).get("__getattr__")  # It runs without being named.
        own_class = [type(module)] * (type(module) is not ModuleType)
        return [*own_class, *[fallback] * (type(fallback) is FunctionType), *self._attributes(vars(module))]

    def _visit_function(self, function: FunctionType) -> Iterable[Any]:
        if not is_followed(function.__globals__.get("__name__")):
            return self.hand_over(getattr(function, "__wrapped__", None))
        code, found = function.__code__, self._attributes(vars(function))
        self.guard.watch_referents(function)
        self._add_code(code)
        cells = zip((("cell", name) for name in code.co_freevars), function.__closure__ or (), strict=True)
        return found + self._once_used([*cells, (code, function.__defaults__), (code, function.__kwdefaults__)])

    def _add_code(self, code: CodeType) -> None:
        self.codes.add(code)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._add_code(inner)

    def _visit_class(self, kind: type) -> Iterable[Any]:
        if not is_followed(kind.__module__):
            return ()
        if not purity.is_python_class(kind):
            _require(purity.is_transparent(kind) or purity.is_pure(kind), "uses", kind)
            if kind is not mx.array:  # Programs add to this one.
                return ()
        [space] = gc.get_referents(vars(kind))
        self.guard.watch_referents(kind)
        entries = self.guard.watch_entries(space, self._is_named_or_special)
        methods = [value for name, value in entries if _is_special(name) and _is_method(value)]
        metaclass = type(kind) if purity.is_python_class(type(kind)) else None
        return [metaclass, *kind.__bases__, *methods, *self._once_used(entries)]

    def _visit_instance(self, item: Any, kind: type) -> Iterable[Any]:
        if layers.is_caches([item]):
            raise Unsupported("the step reads a cache that is not among its arguments")
        if issubclass(kind, np.ndarray):
            self._count(item.nbytes // _NUMPY_BYTES_PER_ITEM)
        if issubclass(kind, mx.array) or (issubclass(kind, np.ndarray) and not item.dtype.hasobject):
            self.guard.watch_array(item)
            self.arrays.append(item)
            if not purity.is_python_class(kind):
                return [kind]
        else:
            for base in kind.__mro__:
                _require(purity.is_python_class(base) or purity.is_transparent(base), "uses", base)
        own = own_dict(item)
        found = [kind] if own is None else [kind, *self._attributes(own)]
        if issubclass(kind, layer_class()):  # Its entries are attributes, but code also asks which of them exist.
            entries = self.guard.watch_entries(item, self._is_kept)
            arrays = [value for key, value in entries if type(value) is mx.array and self._is_kept(key)]
            return [*found, *arrays, *self._once_used(entries)]
        if hasattr(kind, "__len__") and not purity.is_python_class(kind):
            self._count(len(item))
        if issubclass(kind, dict):
            entries = self.guard.watch_entries(item, self._is_kept)
            found += [each for entry in entries if self._is_kept(entry[0]) for each in entry]
        if kind is not dict:
            found += [each for each in self.guard.watch_referents(item) if each is not own]
        self._count(len(found) if purity.is_python_class(kind) else 0)
        return found

    def _attributes(self, space: dict[str, Any]) -> list[Any]:
        if (id(space), None) in self._seen:
            return []
        self._seen[id(space), None] = space
        return self._once_used(self.guard.watch_entries(space, self._is_named))


def _require(is_known: bool, verb: str, item: Any) -> tuple[()]:
    if not is_known:
        name = f"{item.__module__}.{item.__name__}".removeprefix("builtins.").removeprefix("None.")
        raise Unsupported(f"the step {verb} {name}, which is not known to be pure")
    return ()


def _is_special(name: Any) -> bool:
    """Python looks these up on a class without an instruction that names them."""
    return type(name) is str and name[:2] == name[-2:] == "__"


def _is_method(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")
