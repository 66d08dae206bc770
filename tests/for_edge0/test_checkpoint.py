"""The generator of checkpoints in Edge0's format."""

import json
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import pytest
from safetensors import safe_open
from tokenizers import Tokenizer

from backend_cuda.cli import main
from backend_cuda.synthetic import edge0
from backend_cuda.synthetic.edge0_tensors import quantized, save
from backend_cuda.synthetic.edge0_tiers import TIERS


@pytest.mark.parametrize(("tier", "modules", "heads", "shards"), [("8b", 153, 16, 1), ("35b", 310, 33, 4)])
def test_files_hold_what_the_tier_has(checkpoints, tier, modules, heads, shards):
    folder = checkpoints(tier)
    names = {path.name: safe_open(path, "numpy").keys() for path in folder.glob("*.safetensors")}
    assert len(names.pop(f"lora_edge0_{tier}.safetensors")) == 2 * modules
    assert len(names.pop(f"prerouter_edge0_{tier}.safetensors")) == 3 * heads
    assert len(names) == shards
    tokenizer, config = (
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
        json.loads((folder / "config.json").read_text()),
    )
    assert tokenizer.decode(tokenizer.encode("海滨 café").ids) == "海滨 café"
    assert tokenizer.encode("<|im_end|>").ids == [config["eos_token_id"]]
    assert tokenizer.get_vocab_size() == config.get("text_config", config)["vocab_size"]


def test_full_sizes_are_the_published_ones():
    ling, qwen = TIERS["8b"](True), TIERS["35b"](True)

    def size(tensors, part=""):
        return sum(tensor.nbytes for tensor in tensors if part in tensor.name)

    assert len(ling.base) == 1130
    assert size(ling.base, "layers.1.mlp.experts.") == 128 * 1_327_104
    assert size(qwen.base, "layers.1.mlp.switch_mlp.") == 256 * 1_769_472
    assert 0 < 16_413_656 - size(ling.lora) < 40_000  # The rest is the file's header.
    assert 0 < 38_802_304 - size(ling.prerouter) < 6_000


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_matrices_are_centred_and_scaled(tmp_path, bits):
    save(tmp_path, {"a.safetensors": quantized("m", 2100, 4096, gain=3, bits=bits)}, seed=1)
    parts = mx.load(str(tmp_path / "a.safetensors"), stream=mx.cpu)
    with mx.stream(mx.cpu):
        scales, biases = (parts[name][-64:].astype(mx.float32) for name in ("m.scales", "m.biases"))
        matrix = mx.dequantize(parts["m.weight"][-64:], scales, biases, bits=bits) * 4096**0.5
        assert abs(matrix.mean().item()) < 0.03
        assert matrix.std().item() == pytest.approx(3, rel=0.03)


def test_the_seed_decides_every_byte(checkpoints, tmp_path):
    def read(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert main(["checkpoint", "8b", str(tmp_path / "same")]) == 0
    assert main(["checkpoint", "8b", str(tmp_path / "other"), "--seed", "1"]) == 0
    first, other = read(checkpoints("8b")), read(tmp_path / "other")
    assert read(tmp_path / "same") == first
    assert all(other[name] != first[name] for name in first if name.endswith(".safetensors"))


def test_refusals_leave_the_folder_as_it_was(tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    assert main(["checkpoint", "8b", str(tmp_path)]) == 1
    assert "not empty" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    folder = tmp_path / "new"
    assert main(["checkpoint", "8b", str(folder), "--seed=-1"]) == 1
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=10**9)):
        assert main(["checkpoint", "35b", str(folder), "--size", "full"]) == 1
    assert "1.0 GB free" in capsys.readouterr().err
    with mock.patch.object(edge0.Path, "write_text", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        edge0.write_checkpoint(folder, "8b")
    assert not any(folder.iterdir())
