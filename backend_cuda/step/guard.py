"""Notice any change to the Python objects that a trace depended on.

A guard walks everything reachable from its roots once: attributes, containers, closures, classes, and the globals that
their code names. Checking it compares the addresses of what all those objects refer to, which takes a few calls into C.
"""

import ctypes
import dis
import gc
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.step import writes
from backend_cuda.step.placeholders import LOCK

_OPAQUE_CODE = sys.stdlib_module_names | {"numpy", "backend_cuda", "edge0_cuda_shims"}
"""Packages whose classes and functions nobody edits, and whose globals change for reasons of their own."""
_OPAQUE_OBJECTS = ("logging", "threading", "_thread", "concurrent", "asyncio", "queue", "_io", "weakref", "typing")
_NOT_ENTERED = ("_no_grad", "__init__", "__dataclass_fields__", "_abc_impl")
_LARGEST_NUMPY = 1 << 16
_LIST_ITEMS = list.__basicsize__ - 2 * ctypes.sizeof(ctypes.c_void_p)
_INLINE_VALUES = 1 << 2
"""From Python 3.13, the flag of classes whose objects hold their attributes themselves."""


class Guard:
    """The state of everything behind ``roots``, less the attributes named in ``ignore``. It keeps no root alive."""

    def __init__(self, roots: Sequence[Any], ignore: Collection[str] = ()) -> None:
        self._ignore = frozenset((*ignore, "__slotnames__", "__annotations__"))  # Python adds these on demand.
        self._objects: list[Any] = []
        self._named: dict[tuple[int, str], dict[str, Any]] = {}
        self._keys: list[tuple[Set[str], Set[str]]] = []
        self._numpy: list[tuple[np.ndarray, bytes]] = []
        writes.intact[id(self)] = self._ids = set[int]()
        weakref.finalize(self, writes.intact.pop, id(self), None)
        with LOCK:
            seen, stack = dict[int, Any](), list(roots)
            while stack:
                if id(item := stack.pop()) not in seen:
                    seen[id(item)] = item
                    stack.extend(self._visit(item))
            self._objects = [each for each in self._objects if not any(each is root for root in roots)]
            self._spaces, self._names = list(self._named.values()), [name for _, name in self._named]
            self._before = self._referents(roots)  # Kept, so that no address is reused.
            self._addresses = _addresses(self._before)

    def holds(self, roots: Sequence[Any]) -> bool:
        """Say whether nothing has changed."""
        if id(self) not in writes.intact or any(array.tobytes() != before for array, before in self._numpy):
            return False
        if self._is_same(roots):
            return True
        with LOCK:  # Another thread's trace may have had MLX's functions swapped.
            return self._is_same(roots)

    def _is_same(self, roots: Sequence[Any]) -> bool:
        no_new_keys = all(now <= before for now, before in self._keys)
        return no_new_keys and _addresses(self._referents(roots)) == self._addresses

    def _referents(self, roots: Sequence[Any]) -> list[Any]:
        found = gc.get_referents(*self._objects)
        found += gc.get_referents(*roots)
        found += map(dict.get, self._spaces, self._names)
        return found

    def _visit(self, item: Any) -> Iterable[Any]:
        """Watch one object, and return those that it leads to."""
        kind = type(item)
        if kind is mx.array:
            self._ids.add(id(item))
        elif kind is np.ndarray and item.nbytes <= _LARGEST_NUMPY:
            self._numpy.append((item, item.tobytes()))
        elif kind is FunctionType:
            return self._visit_function(item)
        elif issubclass(kind, type):
            if _package(item.__module__) not in _OPAQUE_CODE:
                return [*self._watch_all(*gc.get_referents(vars(item))), *item.__bases__]
        elif kind is dict and not self._ignore.isdisjoint(item):
            return self._watch_all(item)
        elif kind is dict:
            self._objects.append(item)
            return [value for key, value in item.items() if type(key) is not str or key not in _NOT_ENTERED]
        elif not (issubclass(kind, ModuleType | CodeType | FrameType) or _is_opaque(kind.__module__)):
            own, found = _own_dict(item), gc.get_referents(item)
            if issubclass(kind, dict) and not self._ignore.isdisjoint(item):
                return [own, kind, *self._watch_all(item)]
            if (found or gc.is_tracked(item)) and kind is not tuple:  # An empty list may fill.
                self._objects.append(item)
            return [own, *found]
        return ()

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        if _package(function.__globals__.get("__name__")) in _OPAQUE_CODE:
            yield getattr(function, "__wrapped__", None)
            return
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
        globals_, attributes = _names(function.__code__)
        values, modules = self._watch(function.__globals__, globals_), set()
        while values:
            yield (value := values.pop())
            if isinstance(value, ModuleType) and value not in modules and _package(value.__name__) not in _OPAQUE_CODE:
                modules.add(value)
                values += self._watch(vars(value), attributes & vars(value).keys())

    def _watch_all(self, space: dict[str, Any]) -> list[Any]:
        self._keys.append((space.keys(), space.keys() | self._ignore))
        return self._watch(space, space)

    def _watch(self, space: dict[str, Any], names: Iterable[str]) -> list[Any]:
        """Watch some entries of a dictionary, and return their values."""
        names = [name for name in names if name not in self._ignore]
        self._named.update(((id(space), name), space) for name in names)
        return [dict.get(space, name) for name in names if name not in _NOT_ENTERED]


def _own_dict(item: Any) -> Any:
    """Return an object's ``__dict__``, and have Python keep the attributes there, where they have names."""
    own = getattr(item, "__dict__", None)
    if type(item).__flags__ & _INLINE_VALUES:
        with suppress(AttributeError, TypeError):
            object.__setattr__(item, "__dict__", own)
    return own


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


@lru_cache(256)
def _is_opaque(module: Any) -> bool:
    return _package(module) in _OPAQUE_OBJECTS or str(module).startswith(f"{__package__}.")


@lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that a function's code loads, and every name in it."""
    loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(loaded).union(*(a for a, _ in inner)), frozenset(code.co_names).union(*(b for _, b in inner))


def _addresses(items: list[Any]) -> bytes:
    """Return a list's own array of pointers. ``==`` would compare values, and ``is`` in a loop is five times slower."""
    start = ctypes.c_void_p.from_address(id(items) + _LIST_ITEMS).value
    return ctypes.string_at(start, len(items) * ctypes.sizeof(ctypes.c_void_p)) if start else b""
