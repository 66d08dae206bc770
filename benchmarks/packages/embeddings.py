"""BERT through mlx-embeddings' ``generate``, in float32 as its checkpoints are."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from figures import Figure, milliseconds
from mlx_embeddings.models.bert import Model, ModelArgs
from mlx_embeddings.tokenizer_utils import load_tokenizer
from mlx_embeddings.utils import generate

from backend_cuda.synthetic import checkpoints, models, tokenizer

_SIZES = {"all-MiniLM-L6-v2": (6, 384), "bert-base": (12, 768)}
"""Each model's layers and width."""
_HEADS, _POSITIONS = 12, 512
_QUERY_TOKENS, _PASSAGE_TOKENS = range(8, 24), range(32, 128)
_BATCH, _CALLS = 32, 8


def _embed(model: Model, processor: Any, random: np.random.Generator, texts: int, lengths: range) -> float:
    """Return the mean time of some calls, each with new texts. A letter is a token."""

    def call(batch: list[str]) -> None:
        mx.eval(generate(model, processor, batch).text_embeds)

    def text() -> str:
        return "".join(random.choice(list("abcdefgh "), random.choice(lengths)))

    return sum(milliseconds(call, [text() for _ in range(texts)]) for _ in range(_CALLS)) / _CALLS


def bert(tiny: bool) -> Iterator[Figure]:
    documents = tokenizer.documents(ModelArgs.vocab_size)
    settings = documents["tokenizer_config.json"]
    settings |= {"pad_token": settings["eos_token"]}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_documents(Path(folder), documents)
        processor = load_tokenizer(Path(folder))
    for name, sizes in _SIZES.items():
        layers, width = (1, 96) if tiny else sizes
        model = models.randomized(
            Model(ModelArgs("bert", layers, _HEADS, width, 4 * width, _POSITIONS)), 16, mx.float32
        )
        embed = partial(_embed, model, processor, np.random.default_rng(0))
        yield Figure(f"{name}, one query", "ms", partial(embed, 1, _QUERY_TOKENS), warm_ups=8, op_by_op=True)
        yield Figure(f"{name}, {_BATCH} passages", "ms", partial(embed, 2 if tiny else _BATCH, _PASSAGE_TOKENS))
