"""A long life of requests."""

import mlx.core as mx
import numpy as np
import tiny_models
from mlx_lm.generate import generate_step

import backend_cuda


def test_memory_and_compiles_stay_flat_over_a_thousand_requests(gpu):
    model, held, lengths = tiny_models.build("qwen3_moe"), [], np.random.default_rng(0).integers(1, 1500, 1000)
    for length in lengths.tolist():
        assert len(list(generate_step(tiny_models.tokens(1, length)[0], model, max_tokens=20))) == 20
        mx.synchronize()
        held.append(mx.get_active_memory())
    counts = backend_cuda.stats()["step"]
    assert counts["replays"] > 20_000 and counts["traces"] <= 6
    assert min(held[-100:]) <= min(held[100:200]) + (1 << 20)
