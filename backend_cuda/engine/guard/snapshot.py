"""Notice any change to the Python objects that a step read.

``reads`` says what to watch. The usual check compares the addresses of all that those objects refer to, which takes a
few calls into C. Only if one differs does it look at each object, and at the entries that matter.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import mlx.core as mx
import numpy as np

from backend_cuda.compiler.frontend.opaque_ops import LOCK
from backend_cuda.engine.guard import writes
from backend_cuda.runtime import addresses

_LIST_ITEMS = list.__basicsize__ - 2 * ctypes.sizeof(ctypes.c_void_p)
_INLINE_VALUES = 1 << 2
"""From Python 3.13, the flag of classes whose objects hold their attributes themselves."""
_VALUES = (int, float, str, bytes)
_VERSION = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
"""Where a dictionary keeps a number that each change to it changes (PEP 509)."""
_HAS_VERSIONS = sys.version_info < (3, 14)


@dataclass(eq=False)
class _Watch:
    """A dictionary's keys and values in turn, where ``matters`` accepts the key. With none, an object's referents."""

    subject: Any
    matters: Callable[[Any], bool] | None
    before: list[Any]
    addresses: bytes = b""
    ignores_arrays: bool = False

    def relevant(self, contents: list[Any]) -> list[Any]:
        if self.matters is None:
            return list(filter(self._counts, contents)) if self.ignores_arrays else contents
        pairs = zip(contents[::2], contents[1::2], strict=True)
        return [each for pair in pairs if self.matters(pair[0]) and self._counts(pair[1]) for each in pair]

    def _counts(self, value: Any) -> bool:
        return not (self.ignores_arrays and (value is None or isinstance(value, mx.array)))

    def holds(self, subject: Any) -> bool:
        return _all_same(self.relevant(self.before), self.relevant(_contents(subject, self.matters is not None)))

    def fingerprint(self) -> bytes:
        return _addresses(_contents(self.subject, self.matters is not None))


class _Keys:
    """The keys of dictionaries, which are not among their referents.

    Listing them takes as long as all the rest of a check, so that is skipped while the dictionaries' versions stand.
    """

    def __init__(self, spaces: list[dict[Any, Any]]) -> None:
        self._spaces, self._versions = spaces, addresses.reader([id(each) + _VERSION for each in spaces])
        self._seen, self._before = self._versions(), self._listed()

    def _listed(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.keys, self._spaces)))

    def hold(self) -> bool:
        if (versions := self._versions()) == self._seen and _HAS_VERSIONS:
            return True
        if same := _addresses(self._listed()) == _addresses(self._before):
            self._seen = versions
        return same


class Guard:
    """Objects as they were when first watched. Once sealed, it does not keep alive the model that owns it."""

    def __init__(self) -> None:
        self._quiet: list[_Watch] = []
        self._busy: list[_Watch] = []
        """Those that have changed in a way that does not matter, and so must be looked at one by one."""
        self._own: list[_Watch] = []
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._numpy: list[tuple[np.ndarray, tuple[Any, ...]]] = []
        self._objects: list[Any] = []
        self._keys = _Keys([])
        self._kept: list[Any] = []
        self._addresses: bytes | None = None
        self._arrays = writes.WriteWatch()

    def watch_referents(self, item: Any) -> list[Any]:
        """Watch what an object refers to, and return that."""
        self._quiet.append(watch := _Watch(item, None, _contents(item, False)))
        return watch.before

    def watch_entries(self, space: dict[Any, Any], matters: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
        """Watch a dictionary and return its items. ``matters`` may come to accept more keys, until :meth:`seal`."""
        self._quiet.append(_Watch(space, matters, _contents(space, True)))
        return list(dict.items(space))

    def watch_entry(self, space: dict[str, Any], name: str) -> Any:
        """Watch one entry of a large or busy dictionary, and return it or ``None``."""
        self._spaces.append(space)
        self._names.append(name)
        self._values.append(value := dict.get(space, name))
        return value

    def watch_array(self, array: mx.array | np.ndarray) -> None:
        """Watch for writes in place."""
        if isinstance(array, np.ndarray):
            self._numpy.append((array, _state(array)))
        else:
            self._arrays.add(array)

    def holds_so_far(self) -> bool:
        """Say whether nothing has changed, while more is yet to be watched."""
        return self._arrays_hold() and self._rest_holds(None) and all(x.holds(x.subject) for x in self._quiet)

    def seal(self, owner: Any, ignores_arrays: bool = False) -> None:
        """Let go of ``owner``, and of all that did not come to matter."""
        if ignores_arrays:
            self._arrays, self._numpy = writes.WriteWatch(), []
        for watch in (*self._quiet, *self._busy):
            watch.ignores_arrays = ignores_arrays
            watch.before = watch.relevant(watch.before)
            if watch.subject is owner:
                self._own.append(replace(watch, subject=None))
        self._quiet, self._busy = ([x for x in each if x.subject is not owner] for each in (self._quiet, self._busy))
        self._objects, self._keys, self._kept, self._addresses = [], _Keys([]), [], None

    def holds(self, owner: Any) -> bool:
        """Say whether nothing that matters has changed."""
        if not self._arrays_hold():
            return False
        if self._is_quiet() and self._rest_holds(owner):
            return True
        with LOCK:  # Another thread's trace may have had functions swapped.
            return self._rest_holds(owner) and (self._is_quiet() or self._look_closely())

    def _arrays_hold(self) -> bool:
        return self._arrays.intact and all(_state(array) == before for array, before in self._numpy)

    def _is_quiet(self) -> bool:
        return self._addresses == _addresses(gc.get_referents(*self._objects)) and self._keys.hold()

    def _rest_holds(self, owner: Any) -> bool:
        return (
            _all_same(self._values, list(map(dict.get, self._spaces, self._names)))
            and all(watch.holds(owner) for watch in self._own)
            and all(watch.holds(watch.subject) for watch in self._busy)
        )

    def _look_closely(self) -> bool:
        if not all(watch.holds(watch.subject) for watch in self._quiet):
            return False
        watches, self._quiet = self._quiet, []
        for watch in watches:
            before, watch.addresses = watch.addresses, watch.fingerprint()
            (self._quiet if before in (b"", watch.addresses) else self._busy).append(watch)
        self._objects = list({id(watch.subject): watch.subject for watch in self._quiet}.values())
        self._keys = _Keys([watch.subject for watch in self._quiet if watch.matters])
        self._kept = [each for watch in self._quiet for each in _kept(watch)]
        self._addresses = _addresses(gc.get_referents(*self._objects))
        return True


def _kept(watch: _Watch) -> list[Any]:
    """Return what must stay alive so that nothing else takes its address. It may only equal what was there before."""
    return watch.relevant(_contents(watch.subject, watch.matters is not None))


def _contents(subject: Any, entries: bool) -> list[Any]:
    if not entries:
        return gc.get_referents(subject)
    found = list(chain.from_iterable(dict.items(subject)))
    return found if type(subject) is dict else ["__class__", type(subject), "__dict__", own_dict(subject), *found]


def own_dict(item: Any) -> dict[str, Any] | None:
    """Return an object's ``__dict__``, and have Python keep the attributes there, where they have names."""
    if not type(item).__dictoffset__:
        return None
    own: dict[str, Any] = object.__getattribute__(item, "__dict__")
    if type(item).__flags__ & _INLINE_VALUES:
        with suppress(AttributeError, TypeError):
            object.__setattr__(item, "__dict__", own)
    return own


def _state(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _all_same(before: list[Any], now: list[Any]) -> bool:
    return _addresses(before) == _addresses(now) or (len(before) == len(now) and all(map(_same, before, now)))


def _same(a: Any, b: Any) -> bool:
    """A setting that is given its old value again has not changed. ``==`` would take 0.0 for -0.0."""
    return a is b or (type(a) is type(b) and type(a) in _VALUES and repr(a) == repr(b))


def _addresses(items: list[Any]) -> bytes:
    """Return a list's own array of pointers. ``==`` would compare values, and ``is`` in a loop is five times slower."""
    start = ctypes.c_void_p.from_address(id(items) + _LIST_ITEMS).value
    return ctypes.string_at(start, len(items) * ctypes.sizeof(ctypes.c_void_p)) if start else b""
