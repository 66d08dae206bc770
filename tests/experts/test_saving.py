"""Saving over the files that a model is streaming from loses nothing, and the model runs on."""

import json
import os
import resource
import sys
from contextlib import contextmanager

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import tiny_models
from mlx.utils import tree_flatten
from tiny_checkpoint import write_tiny_checkpoint
from twins import Twins

from backend_cuda.experts import budget, files, saving

TIERS = {"RAM": (0, 8, 64), "disk": (1, 0, 4)}
tiers = pytest.mark.parametrize("tiers", TIERS.values(), ids=TIERS)


def logits(model):
    with Twins.op_by_op():  # A model that streams is compiled in other parts, which round differently.
        return np.array(model(tiny_models.tokens(1, 9)))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def retrained(model):
    model.model.norm.weight = model.model.norm.weight * 2
    return model


@pytest.fixture
def in_one_file(checkpoint, load):
    weights = dict(tree_flatten(load(folder := checkpoint()).parameters()))
    for path in folder.glob("model*"):
        path.unlink()
    mx.save_safetensors(folder / "model.safetensors", weights)
    return folder


@pytest.fixture
def in_shards(monkeypatch):
    """Have mlx-lm write three shards."""
    monkeypatch.setattr(mlx_lm.utils, "make_shards", lambda tensors: [dict([*tensors.items()][i::3]) for i in range(3)])


@contextmanager
def full_disk(after):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@tiers
def test_save_weights(backend, in_one_file, load, tiers):
    (path := in_one_file / "model.safetensors").chmod(0o640)
    model = load(in_one_file, *tiers)
    for _ in range(2):
        expected = logits(retrained(model))
        model.save_weights(str(path))
        np.testing.assert_array_equal(logits(model), expected)
        np.testing.assert_array_equal(logits(load(in_one_file)), expected)
    assert sorted(contents(in_one_file)) == ["config.json", path.name] and path.stat().st_mode & 0o777 == 0o640


@tiers
def test_saving_leaves_the_experts_out_of_mlx_s_memory(backend, in_one_file, load, tiers):
    model = load(in_one_file, *tiers)
    mx.synchronize()
    before = mx.get_active_memory()
    model.save_weights(str(in_one_file / "copy.safetensors"))
    mx.synchronize(), mx.synchronize(mx.default_stream(mx.cpu))
    assert mx.get_active_memory() - before < model.layers[-1].mlp.switch_mlp.up_proj.weight.nbytes


@tiers
@pytest.mark.parametrize("per_expert", [False, True])
def test_save_model_with_other_shards(backend, checkpoint, load, in_shards, tiers, per_expert, capsys):
    before = contents(folder := checkpoint(per_expert))
    model = load(folder, *tiers)
    for _ in range(2):
        expected = logits(retrained(model))
        mlx_lm.utils.save_model(save_path=str(folder), model=model)
        np.testing.assert_array_equal(logits(model), expected)
        np.testing.assert_array_equal(logits(model := load(folder, *tiers)), expected)
    assert contents(folder)["model-0.safetensors.replaced"] == before["model-0.safetensors"]
    assert capsys.readouterr().err.count(".replaced") == 2


def test_a_model_whose_experts_were_computed_from_streaming_ones(backend, in_one_file, load):
    """As after ``mlx_lm.fuse --dequantize``: nothing streams any more, but lazy arrays still read the file."""
    expected = logits(load(in_one_file))
    model = load(in_one_file, *TIERS["disk"])
    model.apply(lambda x: x + 0)
    mlx_lm.utils.save_model(in_one_file, model, donate_model=True)
    np.testing.assert_array_equal(logits(load(in_one_file)), expected)


@pytest.mark.parametrize("whole_folder", [False, True])
def test_links_are_followed_as_for_a_resident_model(backend, in_one_file, load, tmp_path_factory, whole_folder):
    snapshot, blob = tmp_path_factory.mktemp("snapshot é"), in_one_file / "0123abcd"
    (snapshot / "config.json").symlink_to(in_one_file / "config.json")
    (link := snapshot / "model.safetensors").symlink_to(os.path.relpath(blob, snapshot))
    (in_one_file / link.name).rename(blob)
    expected = logits(model := retrained(load(snapshot, *TIERS["disk"])))
    mlx_lm.utils.save_model(snapshot, model) if whole_folder else model.save_weights(str(link))
    assert link.resolve() == blob.resolve() and sorted(contents(in_one_file)) == [blob.name, "config.json"]
    np.testing.assert_array_equal([logits(model), logits(load(snapshot))], [expected] * 2)


def test_a_full_disk_changes_nothing(backend, in_one_file, load):
    before, model = contents(in_one_file), load(in_one_file, *TIERS["disk"])
    expected = logits(retrained(model))
    with full_disk(after=100_000), pytest.raises(RuntimeError, match="Unable to write"):
        model.save_weights(str(in_one_file / "model.safetensors"))
    assert contents(in_one_file) == before
    np.testing.assert_array_equal(logits(model), expected)


def test_an_interrupt_between_shards_changes_nothing(cpu, checkpoint, load, in_shards, monkeypatch):
    mlx_lm.utils.save_model(folder := checkpoint(), load(folder, *TIERS["RAM"]))
    before, save = contents(folder), mx.save_safetensors

    def interrupted(file, *args, **kwargs):
        if "00003-of" in file:
            raise KeyboardInterrupt
        save(file, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mx, "save_safetensors", interrupted)
        mlx_lm.utils.save_model(folder, retrained(load(folder, *TIERS["disk"])))
    assert contents(folder) == before


def test_a_file_that_the_program_empties_itself(cpu, in_one_file, load):
    """Experts in RAM are saved from there. Those on disk are gone, which no token or file may hide."""
    in_ram, on_disk = (load(in_one_file, *each) for each in TIERS.values())
    expected = logits(in_ram)
    with (in_one_file / "model.safetensors").open("wb") as file:
        mx.save_safetensors(file, dict(tree_flatten(in_ram.parameters())))
    np.testing.assert_array_equal([logits(in_ram), logits(load(in_one_file))], [expected] * 2)
    for use in (logits, lambda model: model.save_weights(str(in_one_file / "copy.safetensors"))):
        with pytest.raises(files.CheckpointError, match="changed while its experts were streaming"):
            use(on_disk)


SAVES = {
    ".npy": lambda path, x: mx.save(path, x),
    ".npz": lambda path, x: mx.savez(path, x=x),
    "-small.npz": lambda path, x: mx.savez_compressed(file=path, x=x),
    ".safetensors": lambda path, x: mx.save_safetensors(path, {"x": x}, metadata={"a": "b"}),
    ".gguf": lambda path, x: mx.save_gguf(path, {"x": x}),
}


@pytest.mark.parametrize("name", SAVES)
def test_every_function_spares_a_file_that_is_being_read(backend, tmp_path, name):
    def read():
        loaded = mx.load(path)
        return loaded["x"] if isinstance(loaded, dict) else loaded

    path, x = tmp_path / f"array{name}", mx.arange(5000.0)
    SAVES[name](path, x)
    with path.open("rb") as reader:
        before, lazy, other = path.read_bytes(), read(), read()
        SAVES[name](str(path.with_suffix("")), lazy + 1)
        assert mx.array_equal(read(), x + 1) and mx.array_equal(other, x) and reader.read() == before


def test_a_file_that_is_open_for_writing_is_left_to_mlx(tmp_path):
    with (path := tmp_path / "x.npy").open("w+b"):
        assert not saving.is_read([path])
        with path.open("rb"):
            assert saving.is_read([path])


def test_fuse_and_convert_into_the_model_s_own_folder(backend, in_one_file, load, tmp_path_factory, monkeypatch):
    from mlx_lm import convert, fuse
    from mlx_lm.tuner.utils import linear_to_lora_layers

    folder, adapter = in_one_file, tmp_path_factory.mktemp("adapter")
    for path in write_tiny_checkpoint(adapter / "tokenizer").glob("tokenizer*"):
        path.rename(folder / path.name)
    (folder / "generation_config.json").write_text("{}")
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.o_proj"]}
    linear_to_lora_layers(model := load(folder).freeze(), 1, lora)
    model.layers[-1].self_attn.o_proj.lora_b += 0.5
    mx.save_safetensors(adapter / "adapters", dict(tree_flatten(model.trainable_parameters())))
    (adapter / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": lora}))

    def fused(into):
        arguments = ["--model", folder, "--adapter-path", adapter, "--save-path", into]
        monkeypatch.setattr(sys, "argv", ["fuse", *map(str, arguments)])
        monkeypatch.setattr(fuse, "save", mlx_lm.utils.save)  # It may have been imported before the backend was active.
        fuse.main()
        return logits(load(into))

    before, expected = logits(load(folder)), fused(adapter / "fused")
    monkeypatch.setattr(budget, "divide", lambda *_: budget.Division(1, 0, 100_000))
    with pytest.raises(ValueError, match="already exists"):
        convert(str(folder), str(folder))
    np.testing.assert_array_equal(fused(folder), expected)
    assert not np.allclose(before, expected)
