"""One rank of test_distributed.py: decode with each model whole and sharded, and report the difference."""

import json
import signal
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import tiny_models
from mlx_lm.models.cache import make_prompt_cache
from oracle import exact

import backend_cuda

SIZES = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "n_shared_experts": 1}
"""Each half must hold whole groups."""


def decode(model):
    cache = make_prompt_cache(model)
    steps = [tiny_models.tokens(1, length, seed) for seed, length in enumerate((5, 1, 1, 1, 1))]
    return np.concatenate([exact(model(tokens, cache=cache)) for tokens in steps], axis=1)


def main(folder, transport, *cases):
    signal.alarm(300)  # A rank whose peer has died would wait for ever.
    mx.disable_compile()
    group, errors = mx.distributed.init(strict=True, backend=transport), {}
    for case in cases:
        name, kind = case.split(":")
        whole, sharded = (tiny_models.build(name, **SIZES) for _ in range(2))
        (sharded.shard if kind == "tensor" else sharded.model.pipeline)(group)
        mx.eval(sharded.parameters())
        expected = decode(whole)
        errors[case] = np.abs(decode(sharded) - expected).max() / np.abs(expected).max()
    report = backend_cuda.stats() | {"size": group.size(), "errors": errors}
    Path(folder, f"{group.rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
