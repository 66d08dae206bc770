"""Arithmetic between a large array and a Python number.

MLX keeps the number in the host's memory, and every block of the kernel then fetches it across the bus.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any

import mlx.core as mx

from backend_cuda.ops.formats import FLOATS
from backend_cuda.runtime import device
from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

LARGE = 1 << 19
_size = mx.array.size.fget  # While a step is traced, the attribute may refuse.

Operator = Callable[[mx.array, Any], mx.array]


def with_number_on_gpu(operator: Operator) -> Operator:
    """Wrap a commutative operator of ``mx.array``."""

    @wraps(operator)
    def method(self: mx.array, other: Any) -> mx.array:
        suits = type(other) is float and other and _size(self) >= LARGE and self.dtype in FLOATS
        if suits and device.target() and not transforming():
            other = on_device(other, self.dtype)
        return operator(self, other)

    return method


def on_device(value: float, dtype: mx.Dtype) -> mx.array:
    """Return a scalar in the default device's own memory."""
    return _stored(value, dtype, repr(mx.default_device()))


def integers_on_gpu(values: Sequence[int], gpu: Gpu) -> mx.array:
    """Return an int32 array that kernels read from the GPU's own memory. The numbers travel as a launch's arguments."""
    names = [f"i{i}" for i in range(len(values))]
    copy = kernel("integers", gpu, VALUES=", ".join(f"int {name}" for name in names), NAMES=", ".join(names))
    return copy([], [(len(values),)], [mx.int32], values, blocks=(1,), threads=1)[0]


@lru_cache(256)
def _stored(value: float, dtype: mx.Dtype, _device: str) -> mx.array:
    mx.async_eval(number := mx.full(16, mx.array(value, dtype))[:1].squeeze())
    return number
