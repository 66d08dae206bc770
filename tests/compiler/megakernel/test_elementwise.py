"""Every elementwise op, compiled against op by op, at negative numbers and other edges."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact

from backend_cuda.compiler import megakernel
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import MAPS
from backend_cuda.runtime import device

WHOLE = [-128, -9, -8, -7, -2, -1, 0, 1, 2, 3, 7, 8, 100, 127]
FRACTIONS = [-np.inf, -300.5, -7, -2.5, -1, -0.5, -0.1, 0, 0.1, 0.3, 0.5, 1, 1.5, 2, 3, 7, 255, np.inf, np.nan]
BINARY = """
    add arctan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide greater greater_equal left_shift less
    less_equal logaddexp logical_and logical_or maximum minimum multiply not_equal power remainder right_shift subtract
    """.split()  # noqa: SIM905


def results(a, b):
    """Integers are neither divided by zero, nor shifted or raised by what C++ leaves undefined."""
    is_float, found = mx.issubdtype(a.dtype, mx.floating), {"where": mx.where(a > b, a, b)}
    for name in sorted(MAPS - {"where", "truncate_divide"}):
        if is_float and ("bitwise" in name or "shift" in name):
            continue
        other = b
        if not is_float and name in ("floor_divide", "remainder"):
            other = mx.where(b == 0, 3, b).astype(b.dtype)
        elif not is_float and name in ("power", "left_shift", "right_shift"):
            other = b & 3
        found[name] = getattr(mx, name)(*(a, other)[: 1 + (name in BINARY)])
    return found


@pytest.mark.parametrize("dtype", [mx.int8, mx.int32, mx.uint32, mx.float32, mx.bfloat16], ids=str)
def test_edges(everywhere, dtype):
    if everywhere.endswith("75"):
        pytest.skip("no op here differs on sm_75")
    values = np.array(FRACTIONS if mx.issubdtype(dtype, mx.floating) else WHOLE)
    arrays = [mx.array(each.ravel()).astype(dtype) for each in np.meshgrid(values, values)]
    expected = results(*arrays)
    outputs = trace(lambda traced, _: list(results(*traced).values()), arrays)
    own = [node for node in dict.fromkeys(outputs) if node.op != "input"]
    runner = reference.build(own) if everywhere == "reference" else megakernel.build(own, device.target())
    got, wrong = dict(zip(own, runner(arrays, []), strict=True)), []
    for node, (name, wanted) in zip(outputs, expected.items(), strict=True):
        is_rounded = mx.issubdtype(wanted.dtype, mx.floating) and name not in ("floor_divide", "round", "sign")
        tolerance = is_rounded * (2**-6 if wanted.dtype == mx.bfloat16 else 1e-5)
        ours, theirs = exact(got.get(node, arrays[0])), exact(wanted)
        same = np.isclose(ours, theirs, tolerance, tolerance / 4, equal_nan=True)
        wrong += [(name, *(exact(x)[i] for x in arrays), ours[i], theirs[i]) for i in np.flatnonzero(~same)[:3]]
    assert not wrong
