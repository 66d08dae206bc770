"""Notice when anyone else uses a cache that compiled programs are running on.

Every access to a watched cache is reported to :func:`touch`, which first has the session write everything back.

Programs write into KV buffers in place, which is safe only while nothing else can see them. So a buffer is copied
unless a program made it, and either nobody has asked the cache for it since, or all who did have let go of it.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import mlx.core as mx

from backend_cuda.kv.positions import KVPosition, buffers_of, fields_of
from backend_cuda.runtime import records
from backend_cuda.runtime.tracing import is_computed

ATTRIBUTE = "_edge0_watch"
"""Where a cache keeps its watch. Whatever could copy or list that attribute removes it first."""

_EXPOSING = frozenset({"keys", "values", "__dict__", "__reduce__", "__reduce_ex__", "__getstate__"})

watched = WeakSet[Any]()
_lent = WeakKeyDictionary[Any, list[int | None]]()
"""Where the buffers that programs made for a cache lay, when they were first asked for."""


@dataclass
class Flight:
    """The results of a program's last run. Once they are computed, so are its writes, of which MLX knows nothing."""

    stream: Any = None
    results: list[mx.array] = field(default_factory=list)

    def order_before(self, stream: Any = None) -> None:
        """Put the run before later work on ``stream``, or with none, before all later work."""
        if stream is None or (self.results and stream != self.stream):
            mx.eval(self.results)


@dataclass
class Watch:
    """A cache whose buffers nobody else has seen."""

    flight: Flight
    is_writable: bool = True
    """Whether its arrays are whole buffers, rather than views."""
    end_session: Callable[[], None] | None = None
    """While a session holds the cache's arrays and counters, what writes them back."""
    position: KVPosition | None = None


def watch(cache: Any, new: Watch) -> None:
    fields = fields_of(cache)
    if ATTRIBUTE not in fields:
        watched.add(cache)
    fields[ATTRIBUTE] = new


def watch_of(cache: Any) -> Watch | None:
    return fields_of(cache).get(ATTRIBUTE)


def is_owned(cache: Any) -> bool:
    """Say whether a program may write into the cache's buffers. The caller must not hold them yet."""
    found = watch_of(cache)
    return found.is_writable if found else _is_returned(cache)


def _is_returned(cache: Any) -> bool:
    """mlx-lm asks for ``cache.state`` after every prompt, only to evaluate it."""
    lent, fields = _lent.get(cache), fields_of(cache)
    if not (lent and None not in lent and _is_held_once(fields, "keys") and _is_held_once(fields, "values")):
        return False
    buffers = buffers_of(fields)
    return _addresses(buffers) == lent and all(map(records.is_unshared, buffers))


def _addresses(buffers: list[mx.array]) -> list[int | None]:
    return [records.address_of(each) if is_computed(each) else None for each in buffers]


def _is_held_once(holder: Any, key: Any) -> bool:
    """Say whether Python has no other reference to ``holder[key]``, nor to what that holds if it is a tuple."""
    if _references(holder, key) != _ONE_REFERENCE:
        return False
    item = holder[key]
    if type(item) is tuple:
        return all(_references(item, i) == _ONE_REFERENCE for i in range(len(item)))
    return type(item) is mx.array


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


_ONE_REFERENCE = _references([object()], 0)


def reporting(original: Callable[..., Any], is_setter: bool) -> Callable[..., Any]:
    """Wrap ``__getattribute__`` or ``__setattr__`` of a class of caches."""
    attribute = object.__getattribute__

    def get(self: Any, name: str) -> Any:
        if ATTRIBUTE in attribute(self, "__dict__"):
            touch(self, name, setting=False)
        return original(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        if ATTRIBUTE in attribute(self, "__dict__"):
            touch(self, name, setting=True)
        original(self, name, value)

    return put if is_setter else get


def report_access(kind: type) -> None:
    """Have a class of the user's report as the shim has the built-in ones do. That is idle while none is watched."""
    for name in ("__getattribute__", "__setattr__"):
        setattr(kind, name, reporting(getattr(kind, name), is_setter=name == "__setattr__"))


def touch(cache: Any, name: str, setting: bool) -> None:
    """Prepare for someone to get or set an attribute of a watched cache."""
    fields = fields_of(cache)
    found = fields[ATTRIBUTE]
    position = found.position if found.end_session else None
    if name in _EXPOSING:
        expose(cache)
    elif name == "offset" and not setting and position and not position.group.batch:
        position.write(fields)  # Hand-written loops read it at every step.
    elif setting or name in fields:  # A method or a property reports what it reads.
        settle(cache)


def settle(cache: Any) -> None:
    """Bring the cache's attributes up to date."""
    found = watch_of(cache)
    if found and found.end_session:
        found.end_session()


def expose(cache: Any) -> None:
    """Settle the cache, and give up its buffers once they are written."""
    settle(cache)
    fields = fields_of(cache)
    if found := fields.pop(ATTRIBUTE, None):
        watched.discard(cache)
        found.flight.order_before()
        is_whole = found.is_writable and fields.get("keys") is not None and records.are_readable()
        _lent[cache] = _addresses(buffers_of(fields)) if is_whole else []


def expose_all() -> None:
    for cache in list(watched):
        expose(cache)
