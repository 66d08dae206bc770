"""Fine-tuning with mlx-lm."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny_models
from mlx.utils import tree_flatten
from mlx_lm import fuse, lora
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers
from oracle import exact, normal
from tiny_checkpoint import write_tiny_checkpoint

import backend_cuda

SENTENCES = [f"The {animal} of Zork is named Quib." for animal in ("cat", "dog", "owl", "hen")]


def gradients(model):
    _, tree = nn.value_and_grad(model, default_loss)(model, tiny_models.tokens(2, 17), mx.array([[0, 17], [3, 12]]))
    mx.eval(tree)
    return {key: exact(each) for key, each in tree_flatten(tree)}


def stock_gradients(model):
    """mlx-lm 0.31 does not stop the gradient at the experts that a router picks, which stock MLX refuses."""
    argpartition = mx.argpartition
    with mock.patch.object(mx, "argpartition", lambda *args, **named: mx.stop_gradient(argpartition(*args, **named))):
        return gradients(model)


@pytest.fixture
def trainable(request, uncompiled):
    """A model and its gradients from stock MLX. It must precede the backend.

    It trains adapters on every projection, or scales and biases as ``mlx_lm.dwq`` does.
    """
    name, method = request.param.split("-")
    model = tiny_models.build(name).freeze().train()
    with mx.stream(mx.cpu):
        if method == "dwq":
            return model.unfreeze(keys=["scales", "biases"]), stock_gradients(model)
        linear_to_lora_layers(model, tiny_models.LAYERS, {"rank": 4, "scale": 2.0, "dropout": 0.0})
        adapters = tree_flatten(model.trainable_parameters())
        drawn = [(key, 0.05 * normal(each.shape, mx.float32, seed)) for seed, (key, each) in enumerate(adapters)]
        mx.eval(model.load_weights(drawn, strict=False).parameters())
        return model, stock_gradients(model)


@pytest.mark.parametrize(
    ("trainable", "kernels_run"),
    [
        ("llama-lora", {"dequantize"}),
        ("qwen3_5_moe-lora", {"delta_gradient", "route", "vecmat"}),
        ("qwen3_moe-dwq", {"scale_gradient"}),
    ],
    indirect=["trainable"],
)
@pytest.mark.parametrize(
    "everywhere", ["reference", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_gradients_match_stock(trainable, everywhere, kernels_run):
    model, expected = trainable
    found = gradients(model)
    assert found
    for key, ours in found.items():
        assert np.linalg.norm(ours - expected[key]) < 1e-3 * np.linalg.norm(expected[key]), key
    assert everywhere == "reference" or kernels_run <= backend_cuda.stats()["kernels"].keys()


def command(monkeypatch, module, *arguments):
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
    module.main()


def fine_tune(monkeypatch, folder, scratch, *options):
    """Run ``mlx_lm.lora --train``, and return the adapter's folder and each step's loss."""
    for part in ("train", "valid"):
        (scratch / f"{part}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in SENTENCES))
    reports = []
    callback = SimpleNamespace(on_train_loss_report=reports.append, on_val_loss_report=lambda _: None)
    monkeypatch.setattr(lora, "get_reporting_callbacks", lambda *_, **__: callback)
    arguments = ["--model", folder, "--train", "--data", scratch, "--adapter-path", scratch / "adapter"]
    command(monkeypatch, lora, *arguments, "--num-layers", 2, "--steps-per-report", 1, *options)
    return scratch / "adapter", [each["train_loss"] for each in reports]


def loss_of(folder, **adapter):
    model, tokenizer = mlx_lm.load(str(folder), **adapter)
    batch = mx.array([tokenizer.encode(SENTENCES[0])])
    return default_loss(model, batch, mx.array([[0, batch.size]]))[0].item()


@pytest.mark.parametrize("options", [(), ("--grad-checkpoint",), ("--fine-tune-type", "dora")], ids=str)
def test_the_adapter_loads_and_fuses_in_stock_mlx(backend, uncompiled, monkeypatch, tmp_path, options):
    from mlx_lm.models.llama import TransformerBlock

    monkeypatch.setattr(TransformerBlock, "__call__", TransformerBlock.__call__)  # Checkpointing replaces it for good.
    folder = write_tiny_checkpoint(tmp_path / "model", bits=8)
    adapter, losses = fine_tune(monkeypatch, folder, tmp_path, "--iters", 8, "--learning-rate", 2e-3, *options)
    assert losses[-1] < 0.8 * losses[0]
    trained = loss_of(folder, adapter_path=adapter)
    backend_cuda.deactivate()
    with mx.stream(mx.cpu):
        assert loss_of(folder, adapter_path=adapter) == pytest.approx(trained, 1e-3)
        command(monkeypatch, fuse, "--model", folder, "--adapter-path", adapter, "--save-path", tmp_path / "fused")
        assert loss_of(tmp_path / "fused") == pytest.approx(trained, 1e-2)


@pytest.mark.skipif(not os.environ.get("EDGE0_TEST_MODEL"), reason="EDGE0_TEST_MODEL names no model's folder")
def test_the_loss_of_a_real_model_falls(backend, monkeypatch, tmp_path):
    with mx.stream(mx.cpu):
        mlx_lm.convert(os.environ["EDGE0_TEST_MODEL"], str(tmp_path / "model"), quantize=True)
    _, losses = fine_tune(monkeypatch, tmp_path / "model", tmp_path, "--iters", 5, "--learning-rate", 5e-4)
    print(backend, "losses:", np.round(losses, 3))
    assert losses[-1] < 0.5 * losses[0]
    assert backend_cuda.stats()["kernels" if backend == "gpu" else "reference"]
