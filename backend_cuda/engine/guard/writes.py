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
        _maybe_watched.add(id(array))


_watches: set[weakref.ref[WriteWatch]] = set()
"""A plain set can be copied while another thread adds to it, and a ``WeakSet`` cannot."""
_maybe_watched: set[int] = set()
"""The addresses of all watches, and some of dead ones. A cache is written at every step, and skips the search."""


def written(array: object) -> None:
    if (address := id(array)) not in _maybe_watched:
        return
    _maybe_watched.discard(address)  # No watch that has it stays intact.
    for reference in list(_watches):
        if (watch := reference()) and address in watch._addresses:
            watch.intact = False


def distrust_all() -> None:
    """Note that writes will no longer be reported."""
    for reference in list(_watches):
        if watch := reference():
            watch.intact = False
