"""One line on a terminal that says what a long wait is for."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

PATIENCE = 2.0
"""Seconds before the line appears."""
_TICK = 0.1
_GAP = 0.5
"""Waits that follow each other within this many seconds count as one, as do the many short compiles of a first step."""
_WRAP_OFF, _WRAP_ON, _SAVE, _RESTORE, _ERASE = "\x1b[?7l", "\x1b[?7h", "\x1b7", "\x1b8", "\x1b[K"


@dataclass
class _Line:
    """All threads share the line. It is drawn after the cursor and leaves that in place, so streamed text survives."""

    waits: dict[int, str] = field(default_factory=dict)
    began: float = 0.0
    ended: float = -_GAP
    is_shown: bool = False
    painter: threading.Thread | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, ticket: int, what: str) -> None:
        with self.lock:
            if not self.waits and time.monotonic() - self.ended >= _GAP:
                self.began = time.monotonic()
            self.waits[ticket] = what
            self._draw()
            if not self.painter:
                self.painter = threading.Thread(target=self._paint, name="edge0-cuda progress", daemon=True)
                self.painter.start()

    def remove(self, ticket: int) -> None:
        with self.lock:
            self.waits.pop(ticket, None)
            self.ended = time.monotonic()
            if self.is_shown and not self.waits:
                self.is_shown = False
                _write(_ERASE)

    def _paint(self) -> None:
        while True:
            time.sleep(_TICK)
            with self.lock:
                if not self.waits:
                    self.painter = None
                    return
                self._draw()

    def _draw(self) -> None:
        if (seconds := time.monotonic() - self.began) >= PATIENCE:
            self.is_shown = True
            text = f"[edge0-cuda: {next(reversed(self.waits.values()))}, {seconds:.0f} s]"
            _write(f"{_SAVE}{_WRAP_OFF}{text}{_ERASE}{_WRAP_ON}{_RESTORE}")


_line, _tickets = _Line(), count()
os.register_at_fork(after_in_child=lambda: globals().update(_line=_Line()))


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Show ``what``, such as ``"compiling kernels"``, if the wait grows long and stderr is a terminal.

    Waits may nest, or overlap in several threads. The line names the latest, and is cleared when the last one ends.
    """
    if not _on_terminal():
        yield
        return
    ticket = next(_tickets)
    try:
        _line.add(ticket, what)
        yield
    finally:
        _line.remove(ticket)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


def _write(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()
