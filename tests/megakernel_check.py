"""Compare the generated kernel with the graph's reference definition."""

import mlx.core as mx
import numpy as np
from oracle import exact

from backend_cuda.compiler import megakernel
from backend_cuda.compiler.ir import reference
from backend_cuda.runtime import device


def copied(arrays):
    """Both runners write into KV buffers."""
    copies = [mx.array(exact(each)).astype(each.dtype, stream=mx.cpu) for each in arrays]
    mx.eval(copies)
    return copies


def assert_matches(outputs, arrays, integers=(), tolerance=1e-4, runner=None):
    runner = runner or megakernel.build(outputs, device.target())

    def run():
        mx.eval(results := runner(copied(arrays), integers))  # A KV buffer is ready only once the other results are.
        return list(map(exact, results))

    first = run()
    with mx.stream(mx.cpu):
        expected = [exact(each) for each in reference.build(outputs)(copied(arrays), integers)]
    for node, got, wanted in zip(outputs, first, expected, strict=True):
        assert got.shape == (wanted.shape if node.op == "cache_write" else node.shape)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) * mx.issubdtype(node.dtype, mx.floating)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=repr(node))
    if mx.default_device() == mx.gpu:  # On a GPU, the host's reads have moved the weights by now.
        for got, again in zip(first, run(), strict=True):
            np.testing.assert_array_equal(got, again)
    return runner
