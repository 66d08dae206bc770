"""Checkpoints in Edge0's published format with seeded random weights. They run like real ones, but talk nonsense."""

import json
import os
import shutil
import tempfile
from itertools import accumulate, chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from backend_cuda.synthetic.edge0_tensors import Tensor, save
from backend_cuda.synthetic.edge0_tiers import TIERS, Contents

SIZES = ("small", "full")
_END = "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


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
    documents = {"config.json": config, **_tokenizer(contents)}
    if len(shards) > 1:
        places = {tensor.name: name for name, tensors in shards.items() for tensor in tensors}
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        save(Path(scratch), {**shards, **adapters}, seed)
        Path(scratch, "chat_template.jinja").write_text(_CHAT_TEMPLATE)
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


def _tokenizer(contents: Contents) -> dict[str, Any]:
    """Text is encoded byte by byte. Every other id decodes to a made-up word."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ("\u0120" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))  # U+0120 is the space.
    tokens = list(islice(chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words), contents.vocabulary))
    tokens[contents.end_of_turn] = _END
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END},
    }
