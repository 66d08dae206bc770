"""What the repairs share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx

from backend_cuda.repairs import stock
from backend_cuda.runtime import device
from backend_cuda.runtime.device import Stream
from backend_cuda.runtime.launch import fixed_shapes
from backend_cuda.step.placeholders import is_recording

Op = Callable[..., Any]

MOST_BLOCKS = 65_535
"""Along the second or third axis of a CUDA grid."""
MOST_AXES = 10
"""That MLX's CUDA kernels can index."""

shape_of = mx.array.shape.__get__  # While a step is traced, these attributes may refuse.
size_of = mx.array.size.__get__


def reaches_cuda(stream: Stream) -> bool:
    """Say whether a call will run MLX's own CUDA kernels. One that the step compiler traces will not."""
    return device.target(stream) is not None and not is_recording()


def rerouting(stream: Stream) -> AbstractContextManager[Any]:
    """Return the context in which to build another route. That route holds for the present shapes only."""
    fixed_shapes.nodes += 1
    return nullcontext() if stream is None else mx.stream(stream)


def in_pieces(op: Op, most: int, *arrays: mx.array) -> mx.array:
    """Apply ``op`` to at most ``most`` items of the first axis at a time."""
    if not (cuts := list(range(most, len(arrays[0]), most))):
        return op(*arrays)
    return mx.concatenate([op(*each) for each in zip(*(stock.split(x, cuts) for x in arrays), strict=True)])
