"""Tell whether MLX is tracing."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache, partial

import mlx.core as mx

from backend_cuda.runtime import stock

words = (ctypes.c_int64 * (sys.maxsize // 8)).from_address(0)
"""All of the process's memory. Indexing it is several times faster than making a ctypes object for each read."""
_half_words = (ctypes.c_int32 * (sys.maxsize // 4)).from_address(0)
_HEAD = object.__basicsize__


def transforming() -> bool:
    """Say whether the caller is inside ``mx.compile``, ``mx.grad``, ``mx.vmap`` or another transformation."""
    return _probe()[0]()


class _Mapping(threading.local):
    depth = 0


mapping = _Mapping()
"""Counts this thread's running ``mx.vmap`` calls, on the versions of MLX where no kernel can be under one."""


def is_traced(array: mx.array) -> bool:
    """Say whether an array may depend on the inputs of a running transformation."""
    return _method("9is_tracerEv")(ctypes.c_void_p(native(array)))


def native(array: mx.array) -> int:
    """Return the address of the C++ array inside a Python one. nanobind keeps its offset after the object's head."""
    return id(array) + _half_words[(id(array) + _HEAD) >> 2]


def record_of(array: mx.array) -> int:
    """Return the address of MLX's record of an array. Copies share it, and an assignment gives the array another."""
    return words[(id(array) + _half_words[(id(array) + _HEAD) >> 2]) >> 3]


def is_computed(array: mx.array) -> bool:
    """Say whether an array has its values, rather than being lazy or queued."""
    return bool(_method("12is_availableEv")(ctypes.c_void_p(native(array))))


@cache
def _method(mangled: str) -> Callable[[ctypes.c_void_p], bool]:
    """Return a method of the C++ array that answers yes or no."""
    method = getattr(ctypes.PyDLL(mx.__file__), f"_ZNK3mlx4core5array{mangled}")
    method.restype = ctypes.c_bool
    return method


@cache
def _probe() -> tuple[Callable[[], bool], mx.array]:
    """MLX takes an array for a tracer only while something is traced. Python cannot ask, but its library can."""
    leaked: list[mx.array] = []

    def leak(x: mx.array) -> mx.array:
        leaked.append(x)
        return x

    stock.export_function(lambda _: None, leak, mx.array(0))
    return partial(_method("9is_tracerEv"), ctypes.c_void_p(native(leaked[0]))), leaked[0]
