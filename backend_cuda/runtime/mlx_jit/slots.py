"""Replace the pointers through which a loaded library calls the functions of other libraries."""

import atexit
import ctypes
import os
from collections.abc import Callable, Collection, Container
from itertools import count, takewhile
from typing import Any

_PLTRELSZ, _STRTAB, _SYMTAB, _JMPREL, _BIND_NOW, _FLAGS = 2, 5, 6, 23, 24, 30  # Tags of ELF's dynamic section.
_FLAG_BIND_NOW = 8
_SYMBOL_BYTES = 24


class _LinkMap(ctypes.Structure):
    """The start of what a library's handle points to."""

    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic", ctypes.POINTER(ctypes.c_size_t * 2)))


class _Relocation(ctypes.Structure):
    _fields_ = (
        ("offset", ctypes.c_size_t),
        ("kind", ctypes.c_uint32),
        ("symbol", ctypes.c_uint32),
        ("addend", ctypes.c_ssize_t),
    )


class Redirection:
    """Sends a library's calls to C functions of ours, which it keeps alive."""

    def __init__(self, slots: dict[str, ctypes.c_void_p], functions: dict[str, Any]) -> None:
        self._entries = [(slots[name], function, slots[name].value) for name, function in functions.items()]
        atexit.register(self.undo)  # A thread that outlives the interpreter must not call into it.

    def apply(self) -> None:
        for slot, function, _ in self._entries:
            slot.value = ctypes.cast(function, ctypes.c_void_p).value

    def undo(self) -> None:
        for slot, _, original in self._entries:
            slot.value = original


def of_mlx(names: Collection[str], functions: Callable[[ctypes.CDLL], dict[str, Any]]) -> Redirection | None:
    """Prepare to redirect MLX's calls of all ``names``, if that can be done. ``functions`` gets MLX's library."""
    try:
        library = ctypes.CDLL("libmlx.so", os.RTLD_NOLOAD)
    except OSError:  # A build from source may be static.
        return None
    slots = find(library, names)
    return Redirection(slots, functions(library)) if len(slots) == len(names) else None


def find(library: ctypes.CDLL, names: Container[str]) -> dict[str, ctypes.c_void_p]:
    """Return the slots of those ``names`` that the library calls.

    A library that was linked to bind at once has none, since the loader makes its slots read-only.
    """
    link = _LinkMap.from_address(library._handle)
    tags = dict(takewhile(lambda entry: entry[0], (link.dynamic[i] for i in count())))
    if _JMPREL not in tags or _BIND_NOW in tags or tags.get(_FLAGS, 0) & _FLAG_BIND_NOW:
        return {}
    # Not every loader adds the base to these.
    strings, symbols, first = (tags[tag] + link.base * (tags[tag] < link.base) for tag in (_STRTAB, _SYMTAB, _JMPREL))
    slots = {}
    for each in (_Relocation * (tags[_PLTRELSZ] // ctypes.sizeof(_Relocation))).from_address(first):
        start = ctypes.c_uint32.from_address(symbols + each.symbol * _SYMBOL_BYTES).value
        if (name := ctypes.string_at(strings + start).decode()) in names:
            slots[name] = ctypes.c_void_p.from_address(link.base + each.offset)
    return slots
