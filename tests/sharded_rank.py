"""One rank of test_distributed.py: run each case, and report how far it is from a single process's result."""

import functools
import json
import os
import signal
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import tiny_models
from mlx_lm.models.cache import make_prompt_cache
from oracle import exact

import backend_cuda
from backend_cuda.engine import agreement

SIZES = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "n_shared_experts": 1}
"""Each half must hold whole groups."""
STEPS = 4
DROPPED = 1
"""The step whose result nobody evaluates."""

MISHAPS = {
    "declines": lambda: mock.patch.dict(os.environ, EDGE0_STEP="0"),
    "disagrees": lambda: mock.patch.object(agreement, "agree", lambda *_: False),
}
"""What may befall the last rank alone. So may a change to its model."""


def decode(model, batch, changes=False):
    """The prompt's logits are dropped, as mlx-lm drops them."""
    caches = [make_prompt_cache(model) for _ in range(batch)]
    for length, cache in enumerate(caches, 5):
        model(tiny_models.tokens(1, length), cache=cache)
    cache = caches[0] if batch == 1 else [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    results = []
    for step in range(STEPS):
        if changes and step == 2:
            model.model.norm.weight = model.model.norm.weight * 1
        logits = model(tiny_models.tokens(batch, 1, step), cache=cache)
        results += [exact(logits)] if step != DROPPED else []
    return np.concatenate(results, axis=1)


@functools.cache
def decode_alone(name, batch):
    with mock.patch.dict(os.environ, EDGE0_STEP="0"):
        return decode(tiny_models.build(name, **SIZES), batch)


def model_case(group, name, kind, batch, changes):
    expected, sharded = decode_alone(name, batch), tiny_models.build(name, **SIZES)
    (sharded.shard if kind == "tensor" else sharded.model.pipeline)(group)
    mx.eval(sharded.parameters())
    backend_cuda.reset_stats()
    return decode(sharded, batch, changes), expected


def function_case(group):
    """Collectives that do not depend on each other, and that are read in another order than they were called in."""
    peer = 1 - group.rank()

    def step(x):
        total = mx.distributed.all_sum(mx.abs(mx.abs(x) + 0))
        mx.distributed.all_sum(x * 100)
        largest, least = mx.distributed.all_max(x), mx.distributed.all_min(x, group=group)
        theirs = mx.distributed.recv(x.shape, x.dtype, peer) if group.rank() else mx.distributed.send(x, peer)
        return mx.stack([*mx.distributed.all_gather(x[None]), theirs, least, largest, total])

    compiled, got, expected = backend_cuda.compile_step(step), [], []
    backend_cuda.reset_stats()
    for start in range(STEPS):
        first, second = (np.arange(4, dtype=np.float32) + start + 10 * rank for rank in range(2))
        got.append(exact(compiled(mx.array(second if group.rank() else first))))
        expected.append([first, second, first, first, second, first + second])
    return np.array(got), np.array(expected)


def main(folder, transport, *cases):
    signal.alarm(300)  # A rank whose peer has died would wait for ever.
    mx.disable_compile()
    group, reports = mx.distributed.init(strict=True, backend=transport), {}
    for case in cases:
        name, kind, batch, mishap = case.split(":")
        mishap = mishap if group.rank() == group.size() - 1 else ""
        with MISHAPS.get(mishap, nullcontext)():
            if kind == "function":
                got, expected = function_case(group)
            else:
                got, expected = model_case(group, name, kind, int(batch), mishap == "changes")
        error = np.abs(got - expected).max() / np.abs(expected).max()
        reports[case] = backend_cuda.stats() | {"error": error, "bits": zlib.crc32(got.tobytes())}
    Path(folder, f"{group.rank()}.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
