"""The example model, which needs no Edge0."""

import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np

import backend_cuda

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/prerouted_moe.py")


def logits(**options):
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        model = EXAMPLE["Model"](**options)
        mx.eval(model.parameters())
    memories = [EXAMPLE["Memory"]() for _ in model.layers]
    return np.array([np.array(model(tokens, memories)) for tokens in (list(range(40)), [7], [200], [31])])


def test_example_matches_stock_and_needs_both_additions(backend):
    ours, no_lora, no_prerouter = logits(), logits(lora=False), logits(prerouter=False)
    assert backend_cuda.stats()["kernels" if backend == "gpu" else "reference"]
    backend_cuda.deactivate()
    mx.disable_compile()  # On the CPU, it needs a C++ compiler.
    try:
        with mx.stream(mx.cpu):
            stock = logits()
    finally:
        mx.enable_compile()
    np.testing.assert_allclose(ours, stock, atol=1e-3)
    np.testing.assert_allclose(no_prerouter[0], stock[0], atol=1e-3)
    assert abs(no_prerouter - stock)[1:].max(-1).min() > 0.1
    assert abs(no_lora - stock).max(-1).min() > 0.1
