"""In-place writes to arrays, which leave an array's identity as it was. The shim reports them here."""

import weakref


class WriteWatch:
    """Is ``intact`` until one of its arrays is written. Its owner keeps those arrays alive."""

    def __init__(self) -> None:
        self.intact = True
        self._addresses: set[int] = set()
        _watches.add(weakref.ref(self, _watches.discard))

    def add(self, array: object) -> None:
        self._addresses.add(id(array))


_watches: set[weakref.ref[WriteWatch]] = set()
"""A plain set can be copied while another thread adds to it, and a ``WeakSet`` cannot."""


def written(array: object) -> None:
    for reference in list(_watches):
        if (watch := reference()) and id(array) in watch._addresses:
            watch.intact = False


def distrust_all() -> None:
    """Note that writes will no longer be reported."""
    for reference in list(_watches):
        if watch := reference():
            watch.intact = False
