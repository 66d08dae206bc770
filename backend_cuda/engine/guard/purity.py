"""Which compiled functions and types a step may use. Python code needs no entry here, since it is followed as it runs.

A function is pure if its result depends on its arguments alone, and it changes nothing but them. Whatever is not listed
may hide state, so a step that reaches it runs op by op.
"""

import builtins
import ctypes
import re
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cache, partial
from operator import itemgetter
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.runtime import stock

_PURE_MODULES = re.compile(r"c?math|_?operator|itertools|_?functools|_?collections|_abc|_struct|_bisect|types|re|numpy")
_NUMPY_CORE = re.compile(r"numpy\.(_?core\.|dtypes)")
_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in """
    abs all any bin callable chr divmod format hash hex id isinstance issubclass iter len max min next oct ord pow repr
    round sorted sum
    """.split()  # noqa: SIM905
)
_IMPURE_NAMES = re.compile(
    r"attrgetter|methodcaller|fromfile|empty(_like)?"
    r"|(get|set|reset|clear|import|export|new)_\w+|\w+_(capture|compile)|load|save\w*|synchronize|device_info"
)

_IMMUTABLE = (
    *(object, type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, re.Pattern),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(type(namedtuple("_", "field").field), np.ufunc, type(np.sum)),  # type: ignore[misc,attr-defined]
    type(stock.getitem),
)
_TRANSPARENT: tuple[type, ...] = (
    *(tuple, list, set, frozenset, dict, defaultdict, OrderedDict, deque, slice, types.SimpleNamespace, types.CellType),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(types.MethodType, types.MethodWrapperType, property, staticmethod, classmethod, partial, itemgetter),
    *(type(cache(abs)), type(stock.compile(abs)), mx.custom_function, type(mx.array(0).sum)),
)
"""All their state is in the objects that they refer to."""
FUNCTIONS = (types.BuiltinFunctionType, type(mx.add))

_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_TP_TRAVERSE = 71
_CLASS_STATEMENT = _slot(type("_", (), {}), _TP_TRAVERSE)


def is_python_class(kind: type) -> bool:
    """Say whether a ``class`` statement made the type. Those all share one traversal function."""
    return bool(_slot(kind, _TP_TRAVERSE) == _CLASS_STATEMENT)


def is_pure(function: Any) -> bool:
    """Judge a compiled function, or a compiled type as a constructor."""
    module, name = str(function.__module__), function.__name__
    if module == "builtins":
        return isinstance(function, type) or function in _PURE_BUILTINS
    if type(function) is type(mx.add) and not name:  # What a transformation or a custom kernel's factory returns.
        return True
    is_mlx = module.startswith("mlx") and module != "mlx.core.random"
    known = is_mlx or _PURE_MODULES.fullmatch(module) or _NUMPY_CORE.match(module)
    return bool(known and not _IMPURE_NAMES.fullmatch(name))


def is_immutable(kind: type) -> bool:
    """Judge the instances of a compiled type. MLX's are dtypes, devices, streams and their like."""
    of_mlx = kind.__module__.startswith("mlx.core") and kind is not mx.array and kind not in _TRANSPARENT
    return of_mlx or kind in _IMMUTABLE or issubclass(kind, np.generic | np.dtype)


def is_transparent(kind: type) -> bool:
    """Say whether the instances of a compiled type hide no state."""
    return kind in _TRANSPARENT or kind.__name__ == "_lru_list_elem" or is_immutable(kind)
