"""What activating a backend has changed in this process, and how to undo it."""

import os
from collections.abc import Callable

Undo = Callable[[], object]

_undos: list[tuple[str | None, Undo]] = []


def on_deactivate(undo: Undo, attribute: str | None = None) -> None:
    """Have :func:`deactivate` call ``undo``. If that restores an attribute, give its dotted name."""
    _undos.append((attribute, undo))


def set_variable(name: str, value: str) -> None:
    """Set an environment variable until :func:`deactivate`."""
    before = os.environ.get(name)
    os.environ[name] = value

    def restore() -> None:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before

    on_deactivate(restore)


def any_made() -> bool:
    return bool(_undos)


def deactivate() -> None:
    """Undo everything, last change first."""
    while _undos:
        _, undo = _undos.pop()
        undo()


def patched() -> list[str]:
    """Name the attributes that are replaced now."""
    return list(dict.fromkeys(attribute for attribute, _ in _undos if attribute))
