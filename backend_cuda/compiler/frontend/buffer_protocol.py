"""Survive ``np.array(x)`` on a traced array.

MLX's buffer protocol evaluates the array, and lets the C++ exception for a traced one fly through the interpreter,
which corrupts it. Before Python 3.12 only C can replace that slot.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import mlx.core as mx

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_TP_AS_BUFFER = 20 * ctypes.sizeof(ctypes.c_void_p)
_slot = ctypes.c_void_p.from_address(ctypes.c_size_t.from_address(id(mx.array) + _TP_AS_BUFFER).value)
_original = _slot.value or 0


@_GetBuffer
def _get_buffer(array: mx.array, view: int, flags: int) -> int:
    try:
        mx.eval(array)
    except (ValueError, RuntimeError):
        return -1
    return _GetBuffer(_original)(array, view, flags)


def _array_struct(array: mx.array) -> NoReturn:
    """NumPy asks for this once the buffer has failed, and passes on the error."""
    mx.eval(array)
    raise AttributeError("__array_struct__")


@contextmanager
def raising() -> Iterator[None]:
    """Have reading a traced array's memory raise in Python. Other arrays read as ever."""
    _slot.value, mx.array.__array_struct__ = ctypes.cast(_get_buffer, ctypes.c_void_p).value, property(_array_struct)
    try:
        yield
    finally:
        _slot.value = _original
        del mx.array.__array_struct__
