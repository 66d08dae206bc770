import json
from unittest import mock

import mlx.core as mx
import mlx_lm.utils
import pytest
import tiny_models
from mlx.utils import tree_flatten

from backend_cuda.experts import budget, placement, routes

SIZES = {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2}
EXPERT_BYTES = 3 * 64 * 128 * 10 // 16


@pytest.fixture
def checkpoint(tmp_path):
    """Return a function that writes a tiny MoE in two shards, with its experts stacked or one by one."""

    def write(per_expert=False):
        weights = dict(tree_flatten(tiny_models.build("qwen2_moe", **SIZES).parameters()))
        with mx.stream(mx.cpu):
            for name in [name for name in weights if per_expert and "switch_mlp" in name]:
                weights |= {name.replace("switch_mlp", f"experts.{i}"): x for i, x in enumerate(weights.pop(name))}
            shards = {f"model-{i}.safetensors": dict(list(weights.items())[i::2]) for i in range(2)}
            for name, shard in shards.items():
                mx.save_safetensors(str(tmp_path / name), shard)
        config = tiny_models.configuration("qwen2_moe", **SIZES) | {"quantization": {"group_size": 64, "bits": 4}}
        index = {"weight_map": {key: name for name in shards for key in shards[name]}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        return tmp_path

    return write


@pytest.fixture
def load(monkeypatch):
    """Return a function that loads a model with so many layers resident, and experts in the pool and on the host."""
    monkeypatch.setattr(placement, "MIN_SLOTS", 4)
    monkeypatch.setattr(routes, "WAVE_BYTES", 5 * 64 * 128 // 2)

    def load(folder, resident=4, pool=0, host=0, **options):
        division = budget.Division(resident, pool * EXPERT_BYTES, host * EXPERT_BYTES)
        with mock.patch.object(budget, "divide", return_value=division):
            return mlx_lm.utils.load_model(folder, **options)[0]

    return load
