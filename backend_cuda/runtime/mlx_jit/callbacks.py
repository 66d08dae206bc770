"""C functions that Python serves on a thread of its own.

A plain ctypes callback would run the main thread's signal handlers. Ctrl-C would then be lost, and the callback would
return garbage. Here the calling thread runs no bytecode at all, so the interrupt is raised once it is back in Python.
"""

import ctypes
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

_BARRIER_WORDS = 8  # More than a pthread_barrier_t takes.


class Server:
    """Serves one call at a time, so callers must hold a lock. A function that raises gives ``failure``."""

    def __init__(self, failure: int) -> None:
        libc, barrier = ctypes.CDLL(None), (ctypes.c_uint64 * _BARRIER_WORDS)()
        libc.pthread_barrier_init(barrier, None, 2)
        self._meetings = map(libc.pthread_barrier_wait, repeat(barrier))  # No signal ends this wait.
        self._request = Exception()  # Its __init__ is C code that keeps any arguments.
        self._failure = self._finish = partial(int, failure)
        results = map(methodcaller("__call__"), map(attrgetter("_finish"), repeat(self)))
        self._replies = map(itemgetter(2), zip(self._meetings, self._meetings, results, strict=False))
        threading.Thread(target=self._serve, name="edge0-cuda callbacks", daemon=True).start()

    def callback(self, function: Callable[..., int | partial[int]], parameters: Sequence[Any]) -> Any:
        """Return a C function that takes ``parameters`` and returns an int. Keep it for as long as C may call it.

        ``function`` may return a ``partial`` of a C function instead, which the caller's own thread then runs.
        """

        class Call:
            """ctypes calls the class with the arguments, and then converts the instance to an int."""

            __init__ = staticmethod(partial(Exception.__init__, self._request, function))  # type: ignore[assignment]
            __index__ = staticmethod(partial(next, self._replies))

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(Call)

    def _serve(self) -> None:
        for _ in self._meetings:
            function, *arguments = self._request.args
            self._finish = self._failure
            try:
                result = function(*arguments)
                self._finish = result if type(result) is partial else partial(int, result)
            except Exception:
                traceback.print_exc()
            next(self._meetings)
