"""Kernels that take weights by address must notice when MLX moves one."""

import mlx.core as mx
import numpy as np

from backend_cuda.runtime import addresses, device


def test_this_mlx_keeps_its_records_where_we_look():
    with mx.stream(mx.cpu):
        whole = mx.arange(100, dtype=mx.int32)
        mx.eval(part := whole[8:])
    (record, start), (same, offset) = addresses.records([whole, part])
    assert (same, start, offset) == (record, 0, 32)


def test_reading_an_array_on_the_host_is_noticed(gpu):
    mx.synchronize()
    mx.clear_cache()  # A buffer that was moved once does not move again.
    mx.eval(arrays := [mx.random.uniform(shape=(1000,))[4:] for _ in range(300)])
    known = addresses.Addresses(arrays, device.target())
    assert known.hold()
    np.array(arrays[299])
    assert not known.hold()
    assert addresses.locate(arrays, device.target())[299] != known.values[299]
