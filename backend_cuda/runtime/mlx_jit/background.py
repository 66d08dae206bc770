"""Compile our kernels side by side, while Python goes on building the graph that launches them.

A node of MLX's graph holds its kernel's image. Until that is compiled, the node gets a ticket in its place. MLX hands
the ticket to the driver at the first launch, and that call is redirected to wait for the real image.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from ctypes import c_char_p, c_uint, c_void_p
from functools import partial
from typing import Any

from backend_cuda.runtime.jit import Image
from backend_cuda.runtime.mlx_jit import callbacks, slots

_LOAD = "cuModuleLoadDataEx"
_PARAMETERS = (c_void_p, c_void_p, c_uint, c_void_p, c_void_p)
_INVALID_IMAGE = 200
_TICKET = b"\xffedge0 "  # Like an image, it is not text.


class Compiler:
    def __init__(self) -> None:
        self.is_on = False
        self._images: dict[bytes, Future[Image]] = {}
        self._unfinished: set[Future[Image]] = set()
        self._pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "edge0-cuda compile")
        self._redirection: slots.Redirection | None = None
        self._lock = threading.Lock()

    def start(self, entry: str, build: Callable[[], Image]) -> Image:
        """Return what a node of MLX's can launch as ``build()``, whose kernel is named ``entry``."""
        ticket = _TICKET + entry.encode()
        with self._lock, suppress(RuntimeError):  # The pool takes no work while Python exits.
            if ticket not in self._images and self._is_redirected():
                self._images[ticket] = image = self._pool.submit(build)
                self._unfinished.add(image)
                image.add_done_callback(self._unfinished.discard)
        return Image(entry, ticket) if ticket in self._images else build()

    def is_busy(self) -> bool:
        """Say whether any kernel is still being compiled."""
        return bool(self._unfinished)

    def finish(self) -> None:
        """Wait for all that was started, and raise what any of it raised."""
        for image in wait(list(self._images.values())).done:
            image.result()

    def functions(self, driver: Any) -> dict[str, Any]:
        """Return the C function that stands for the driver's."""
        real = getattr(driver, _LOAD)
        real.argtypes = _PARAMETERS

        def load(module: int, image: int, *options: Any) -> partial[int]:
            code = self._images[text].result().code if (text := ctypes.string_at(image)).startswith(_TICKET) else None
            return partial(real, module, c_char_p(code) if code else image, *options)  # It needs the caller's context.

        return {_LOAD: callbacks.Server(_INVALID_IMAGE).callback(load, _PARAMETERS)}

    def _is_redirected(self) -> bool:
        """Tickets may be launched at any later time, so this is never undone."""
        if not self._redirection and (found := slots.of_mlx([_LOAD], self.functions)):
            found.apply()
            self._redirection = found
        return bool(self._redirection)


compiler = Compiler()
