"""Borrow the CUDA stream behind MLX's default stream, to launch kernels on it that MLX knows nothing of.

Two nodes enclose those kernels. An empty launch before them makes MLX queue their inputs and allocate their outputs. A
``depends`` after them keeps all those buffers from reuse, and stands for the kernels in MLX's graph.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import addresses, device, records
from backend_cuda.runtime.launch import Shape, kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import is_computed, native

_MARKER = (16,)
"""The shape of an output that only stands for its launch. MLX would keep a smaller one in the host's memory."""


class _Stream(ctypes.Structure):
    """MLX's ``Stream``."""

    _fields_ = (("index", ctypes.c_int), ("device_type", ctypes.c_int), ("device_index", ctypes.c_int))


class _Encoder(ctypes.Structure):
    """The start of MLX's ``cu::CommandEncoder``."""

    _fields_ = (("device", ctypes.c_void_p), ("stream", ctypes.c_void_p))


@cache
def can_borrow(gpu: Gpu) -> bool:
    """Say whether this MLX keeps streams and addresses where we look for them."""
    [probe] = _empty_node([], [_MARKER], [mx.uint8], gpu)
    located = addresses.locate([probe], gpu)
    if not records.are_readable() or [records.address_of(probe)] != located:
        return False
    try:
        return bool(_encoder().device == _function("6deviceEi", ctypes.c_int)(device.index()))
    except AttributeError:
        return False


class Loan:
    """Call :meth:`prepare` before the first launch, and :meth:`end` after the last, also if one fails."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._held: list[mx.array] = []
        self.outputs: list[mx.array] = []

    @property
    def stream(self) -> int:
        """There must be an output by now."""
        return int(_encoder().stream)

    def prepare(self, inputs: Sequence[mx.array], shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype]) -> list[Any]:
        """Return the addresses of the inputs, each with contiguous rows, and then of new outputs."""
        waiting = [each for each in inputs if not is_computed(each)]
        outputs = []
        if waiting or shapes:
            mx.async_eval(outputs := _empty_node(waiting, shapes or [_MARKER], dtypes or [mx.uint8], self._gpu))
            self._held += outputs
        self.outputs += outputs[: len(shapes)]
        self._held += inputs
        found = list(map(records.address_of, (*inputs, *outputs[: len(shapes)])))
        for i, address in enumerate(found):
            if address is None:
                [found[i]] = self.prepare([mx.contiguous(inputs[i])], (), ())
        return found

    def end(self) -> list[mx.array]:
        """Return the outputs and a last, small array. MLX takes them as computed once the kernels are done."""
        if not self.outputs:  # The first ``prepare`` failed, and MLX 0.32.2 crashes on ``depends`` of no arrays.
            return []
        try:
            done = mx.depends([mx.array(0)], self._held)  # MLX holds every input but the one that a node passes on.
            mx.async_eval(outputs := [*mx.depends(self.outputs, done), *done])
        except BaseException:  # Nothing holds the buffers now, so no kernel may outlive this.
            mx.synchronize()
            raise
        return outputs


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
