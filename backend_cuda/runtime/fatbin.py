"""Compress a cubin with NVIDIA's nvFatbin. MLX copies a kernel's image into every node, which is most of its cost.

This uses ctypes, because CuPy brings ``cuda.bindings`` only from 14.3, and PyTorch may pin a version that clashes.
"""

import ctypes
from functools import cache
from typing import Any


def compress(cubin: bytes, machine: str) -> bytes:
    """Return an image that the driver loads in place of the cubin, which is for a ``machine`` such as ``90a``."""
    handle, size, options = ctypes.c_void_p(), ctypes.c_size_t(), (ctypes.c_char_p * 1)(b"-compress-all")
    _call("nvFatbinCreate", ctypes.byref(handle), options, ctypes.c_size_t(len(options)))
    try:
        _call("nvFatbinAddCubin", handle, cubin, ctypes.c_size_t(len(cubin)), machine.encode(), b"kernel")
        _call("nvFatbinSize", handle, ctypes.byref(size))
        _call("nvFatbinGet", handle, image := ctypes.create_string_buffer(size.value))
        return image.raw
    finally:
        _call("nvFatbinDestroy", ctypes.byref(handle))


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"[compile] {name} failed with status {status}.")


@cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvfatbin").abs_path)
