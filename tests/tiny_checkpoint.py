"""A seeded Llama checkpoint with a tokenizer, small enough to write in each test."""

import json
import string

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "rms_norm_eps": 1e-6,
    "vocab_size": 128,
    "tie_word_embeddings": False,
}


def write_tiny_checkpoint(folder, bits=None):
    """Write it in two shards, and return ``folder``."""
    folder.mkdir(parents=True)
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        model = llama.Model(llama.ModelArgs.from_dict(CONFIG))
        if bits:
            nn.quantize(model, 64, bits)
        weights = tree_flatten(model.parameters())
        shards = {f"model-0000{i + 1}-of-00002.safetensors": dict(weights[i::2]) for i in range(2)}
        for name, shard in shards.items():
            mx.save_safetensors(str(folder / name), shard)
    letters = [*string.printable, *map(chr, range(0xE0, 0xFB)), "</s>"]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": CONFIG | ({"quantization": {"group_size": 64, "bits": bits}} if bits else {}),
        "model.safetensors.index.json": {"weight_map": {key: name for name in shards for key in shards[name]}},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "</s>",
            "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
