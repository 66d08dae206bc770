"""The pieces that the shim puts into Edge0, without Edge0."""

import shutil
import weakref
from dataclasses import make_dataclass
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from edge0_cuda_shims.for_edge0.layer import layer_class
from edge0_cuda_shims.for_edge0.penalty import Penalty

from backend_cuda import BackendError
from backend_cuda.runtime import stock

PREFIX = "model.layers.{layer}.mlp.experts"


class Streaming:
    def defragment(self): ...


def open_layer(folder, index=1):
    path = str(folder / "model.safetensors")
    shard = SimpleNamespace(path=path)
    quant = make_dataclass("Quant", ["bits", "group_size", "mode"])(4, 64, "affine")
    return layer_class(Streaming)([shard], index, SimpleNamespace(num_experts=128, key_template=PREFIX, quant=quant))


def test_layer_gives_each_chosen_experts_output(backend, checkpoints):
    random, layer = np.random.default_rng(0), open_layer(checkpoints("8b"))
    with mx.stream(mx.cpu):
        tensors = mx.load(str(checkpoints("8b") / "model.safetensors"))

        def dense(name):
            w, *rest = (tensors[f"{PREFIX.format(layer=1)}.{name}.{part}"] for part in ("weight", "scales", "biases"))
            return np.array(stock.dequantize(w, *(each.astype(mx.float32) for each in rest)), np.float64)

        gate, up, down = map(dense, ("gate_proj", "up_proj", "down_proj"))
    for tokens in (1, 40):
        x, chosen = random.normal(size=(1, tokens, 128)).astype(np.float32), random.integers(128, size=(1, tokens, 8))
        g, u = (np.einsum("btkoi,bti->btko", w[chosen], x) for w in (gate, up))
        expected = np.einsum("btkoi,btki->btko", down[chosen], g / (1 + np.exp(-g)) * u)
        layer.stage_experts([0])
        np.testing.assert_allclose(np.array(layer(mx.array(x), mx.array(chosen, mx.uint32))), expected, atol=1e-4)


def test_layers_share_experts_until_closed(cpu, checkpoints, tmp_path):
    shutil.copy(checkpoints("8b") / "model.safetensors", tmp_path)
    first, second = open_layer(tmp_path), open_layer(tmp_path)
    assert first._store is second._store is not open_layer(checkpoints("8b"))._store
    assert first.stats()["resident_bytes"] == 128 * 3 * 128 * 64 * 9 // 16
    store = weakref.ref(first._store)
    first.close(), second.close()
    assert store() is None
    with pytest.raises(RuntimeError, match="closed"):
        first(None, None)


def test_layer_errors_name_the_cause(cpu, checkpoints):
    layer = open_layer(checkpoints("8b"))
    with pytest.raises(BackendError, match=r"Streaming\.defragment.*pre-edge0-infer"):
        layer.defragment()
    assert not hasattr(layer, "anything_else")
    with pytest.raises(ValueError, match="no experts for layer 0"):
        open_layer(checkpoints("8b"), 0)


def test_top_k_breaks_ties_as_a_stable_sort(backend):
    """Metal sorts stably. A prediction is the route, and half-precision scores often tie."""
    scores = np.random.default_rng(0).integers(20, size=(33, 256)).astype(np.float32)
    order = np.argsort(scores, kind="stable")
    for dtype in (mx.float16, mx.bfloat16, mx.float32):
        x = mx.array(scores).astype(dtype)
        np.testing.assert_array_equal(np.sort(np.array(mx.argpartition(x, -4)[:, -4:])), np.sort(order[:, -4:]))
        np.testing.assert_array_equal(np.sort(np.array(mx.argpartition(x, 7)[:, :8])), np.sort(order[:, :8]))


def test_penalty_follows_any_change_of_history(backend):
    random, penalize, history = np.random.default_rng(0), Penalty(), [3, 3, 9]
    for turn in range(12):
        logits = random.normal(size=50 + turn // 10).astype(np.float32)
        history.append(int(random.integers(50)))
        if turn % 4 == 3:
            history[0] += 1
        if turn == 5:
            history = history[:2]
        expected = logits.copy()
        expected[history] = np.where(logits > 0, logits / np.float32(1.1), logits * np.float32(1.1))[history]
        np.testing.assert_allclose(np.array(penalize(mx.array(logits), history, 1.1)), expected, rtol=1e-6)
