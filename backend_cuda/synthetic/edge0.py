"""Checkpoints in Edge0's published format with seeded random weights. They run like real ones, but talk nonsense."""

import json
import os
import shutil
import tempfile
from itertools import accumulate, chain
from pathlib import Path

from backend_cuda.synthetic import tokenizer
from backend_cuda.synthetic.edge0_tensors import Tensor, save
from backend_cuda.synthetic.edge0_tiers import TIERS, Contents

SIZES = ("small", "full")


def write_checkpoint(folder: str | os.PathLike[str], tier: str, size: str = "small", seed: int = 0) -> Path:
    """Write base weights, LoRA, prerouter heads and a tokenizer to a new or empty folder, all or nothing."""
    if tier not in TIERS or size not in SIZES or seed < 0:
        wanted = f"a tier of {list(TIERS)}, a size of {list(SIZES)} and a seed of 0 or more"
        raise ValueError(f"expected {wanted}, but got {tier!r}, {size!r} and {seed}")
    folder = Path(folder).resolve()
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new folder")
    contents = TIERS[tier](size == "full")
    shards = _shards(contents)
    adapters = {
        f"lora_edge0_{tier}.safetensors": contents.lora,
        f"prerouter_edge0_{tier}.safetensors": contents.prerouter,
    }
    folder.mkdir(parents=True, exist_ok=True)
    needed = sum(tensor.nbytes for tensor in chain(contents.base, *adapters.values()))
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"the checkpoint takes {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free")
    config = {**contents.config, "transformers_version": "5.8.1"}  # With none, loading a large tokenizer warns.
    documents = {"config.json": config, **tokenizer.documents(contents.vocabulary, contents.end_of_turn)}
    if len(shards) > 1:
        places = {tensor.name: name for name, tensors in shards.items() for tensor in tensors}
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        save(Path(scratch), {**shards, **adapters}, seed)
        Path(scratch, "chat_template.jinja").write_text(tokenizer.CHAT_TEMPLATE)
        for name, document in documents.items():
            Path(scratch, name).write_text(json.dumps(document))
        for path in list(Path(scratch).iterdir()):
            path.rename(folder / path.name)
    return folder


def _shards(contents: Contents) -> dict[str, list[Tensor]]:
    if contents.shards == 1:
        return {"model.safetensors": contents.base}
    ends = list(accumulate(tensor.nbytes for tensor in contents.base))
    shards: dict[str, list[Tensor]] = {}
    for tensor, end in zip(contents.base, ends, strict=True):
        number = (end - 1) * contents.shards // ends[-1] + 1
        shards.setdefault(f"model-{number:05}-of-{contents.shards:05}.safetensors", []).append(tensor)
    return shards
