"""Borrow the CUDA stream behind MLX's default stream, to launch kernels on it that MLX knows nothing of.

Two empty nodes enclose those kernels. The first makes MLX queue their inputs and allocate their outputs. The second
keeps all those buffers from reuse, and stands for the kernels in MLX's graph.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import addresses, device
from backend_cuda.runtime.launch import Shape, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import native

_MARKER = (16,)
"""The shape of an output that only stands for its launch. MLX would keep a smaller one in the host's memory."""
_PAGE = 4096
"""An axis holds under 2^31 elements."""


class _Stream(ctypes.Structure):
    """MLX's ``Stream``."""

    _fields_ = (("index", ctypes.c_int), ("device_type", ctypes.c_int), ("device_index", ctypes.c_int))


class _Encoder(ctypes.Structure):
    """The start of MLX's ``cu::CommandEncoder``."""

    _fields_ = (("device", ctypes.c_void_p), ("stream", ctypes.c_void_p))


@dataclass
class Loan:
    stream: int
    addresses: list[int]
    """Of the inputs, and then of the outputs."""
    outputs: list[mx.array]
    """Once the loan has ended, these and a last, small one are computed when the kernels are done."""


@cache
def can_borrow(gpu: Gpu) -> bool:
    """Say whether this MLX keeps streams and addresses where we look for them."""
    [probe] = _empty_node([], [_MARKER], [mx.uint8], gpu)
    if not addresses.Addresses([probe], gpu).hold():
        return False
    try:
        return bool(_encoder().device == _function("6deviceEi", ctypes.c_int)(device.index()))
    except AttributeError:
        return False


@contextmanager
def borrowed(
    inputs: Sequence[mx.array], shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype], gpu: Gpu
) -> Iterator[Loan]:
    """The inputs are contiguous. There is at least one output."""
    outputs = _empty_node(inputs, shapes, dtypes, gpu)
    mx.async_eval(outputs)
    arrays = [*inputs, *outputs]
    loan = Loan(_encoder().stream, list(map(addresses.address_of, arrays)), [])
    try:
        yield loan
    finally:
        done = _empty_node(arrays, [_MARKER], [mx.uint8], gpu)
        loan.outputs = [*mx.depends(outputs, done), *done]
        mx.async_eval(loan.outputs)


def uninitialized(size: int, gpu: Gpu) -> mx.array:
    """Return at least this many bytes."""
    return _empty_node([], [(size // _PAGE + 1, _PAGE)], [mx.uint8], gpu)[0]


def _empty_node(
    inputs: Sequence[mx.array], shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype], gpu: Gpu
) -> list[mx.array]:
    return kernel("empty", gpu)(inputs, shapes, dtypes, blocks=(1,), threads=1, contiguous=False)


def _encoder() -> _Encoder:
    """This thread has evaluated something on its default stream, or else MLX would abort."""
    stream = mx.default_stream(mx.default_device())
    find = _function("19get_command_encoderENS0_6StreamE", _Stream)
    return _Encoder.from_address(find(_Stream.from_address(native(stream))))


@cache
def _function(mangled: str, argument: Any) -> Any:
    """Return a function of ``mlx::core::cu`` that returns a reference."""
    function = getattr(ctypes.PyDLL(mx.__file__), f"_ZN3mlx4core2cu{mangled}")
    function.argtypes, function.restype = [argument], ctypes.c_void_p
    return function
