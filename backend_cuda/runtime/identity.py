"""A weak dictionary for keys that cannot be hashed, such as arrays."""

import weakref
from typing import Generic, TypeVar

Value = TypeVar("Value")


class WeakIdentityMap(Generic[Value]):
    """Keys are compared with ``is``. An entry goes when its key does, so before another object can take its address."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], Value]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __setitem__(self, key: object, value: Value) -> None:
        entries, address = self._entries, id(key)
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)
