"""The phase that selects rows along a cache."""

import mlx.core as mx
import numpy as np
from megakernel_check import assert_matches

from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Op

CAPACITY = 8192


def test_ties_go_as_in_a_stable_sort(main_kernels):
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(size=CAPACITY), rng.integers(-2, 3, CAPACITY), np.zeros(CAPACITY)])
    values[0, :40] = [np.nan, np.inf, -np.inf, -0.0] * 10
    cases = [(mx.bfloat16, 2048, True), (mx.float16, 5, True), (mx.float32, 2048, False), (mx.int32, 300, True)]
    b, arrays = Builder(), [mx.array(values if kind != mx.int32 else values[1:]).astype(kind) for kind, *_ in cases]
    length, outputs = b.node(Op.INTEGER, (), (), mx.int32, slot=0), []
    for slot, (dtype, count, largest) in enumerate(cases):
        x = b.node(Op.INPUT, (), arrays[slot].shape, dtype, slot=slot)
        outputs.append(b.node(Op.TOP_K, (x, length), (x.shape[0], count), mx.uint32, largest=largest))
    runner = None
    for rows in (2048, 2049, 5003, CAPACITY):
        runner = assert_matches(outputs, arrays, [rows], runner=runner)
