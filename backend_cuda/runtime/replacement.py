"""Have a Python function pass for one of MLX's."""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakSet

LOCK = threading.RLock()
"""Held while replacements are listed."""

_all: "WeakSet[Replacement]" = WeakSet()


class Replacement:
    """Calls ``__wrapped__``, and is otherwise like ``original``: stored on a class, it does not bind as a method.

    ``__call__`` is a slot that holds the function itself, so a call passes through no other Python frame.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__", "original")
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        self.__call__ = self.__wrapped__ = function
        self.original, self.__module__ = original, function.__module__
        for name in ("__name__", "__qualname__", "__doc__"):
            if hasattr(original, name):
                setattr(self, name, getattr(original, name))
        with LOCK:
            _all.add(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.original.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.original.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<replacement of {self.original!r}>"


def replacing(original: Any, new: Any) -> Any:
    """Return what to put in place of ``original``: ``new``, unless only ``new`` would bind as a method."""
    is_unbound = callable(original) and not isinstance(original, type) and not hasattr(type(original), "__get__")
    return Replacement(new, original) if is_unbound and type(new) is FunctionType else new


def redirect(target: Callable[[Replacement], Callable[..., Any]]) -> None:
    """Have each replacement that exists now call ``target(replacement)``."""
    with LOCK:
        for each in _all:
            each.__call__ = target(each)
