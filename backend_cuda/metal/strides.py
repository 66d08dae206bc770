"""Read the strides of lazy arrays. MLX knows them only at evaluation, and tells only kernels that it compiles."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mlx.core as mx

from backend_cuda.runtime.device import Stream


def strides_of(arrays: Sequence[mx.array], stream: Stream) -> mx.array:
    """Return the strides of each array in turn, in elements, as one int64 array."""
    return _reader(tuple((array.dtype, array.ndim) for array in arrays))(
        inputs=arrays,
        output_shapes=[(sum(array.ndim for array in arrays),)],
        output_dtypes=[mx.int64],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        stream=stream,
    )[0]


@cache
def _reader(kinds: tuple[tuple[mx.Dtype, int], ...]) -> Any:
    source = "".join(f"*out++ = in{i}_strides[{axis}];" for i, (_, rank) in enumerate(kinds) for axis in range(rank))
    names = [f"in{i}" for i in range(len(kinds))]
    return mx.fast.cuda_kernel("strides", names, ["out"], source, ensure_row_contiguous=False)
