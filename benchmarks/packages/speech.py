"""Transcription by mlx-whisper and by mlx-audio, with a set number of tokens for each half minute."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from figures import Figure, expect_tokens, milliseconds
from mlx.utils import tree_flatten

from backend_cuda.synthetic import checkpoints, models, tokenizer

_SAMPLES_A_SECOND, _WINDOW_SECONDS = 16000, 30
_TOKENS, _TINY_TOKENS = 100, 6
"""Half a minute of speech has about 75 words."""


def _noise(seconds: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.1, seconds * _SAMPLES_A_SECOND).astype(np.float32)


def whisper(tiny: bool) -> Iterator[Figure]:
    """The end of the text and all timestamps but the first are suppressed, so random weights fill every window."""
    import mlx_whisper
    from mlx_whisper.tokenizer import get_tokenizer
    from mlx_whisper.whisper import ModelDimensions, Whisper

    width, heads, layers, tokens, windows = (64, 1, 1, _TINY_TOKENS, 1) if tiny else (768, 12, 12, _TOKENS, 2)
    sizes = {"n_mels": 80, "n_audio_ctx": 1500, "n_vocab": 51865, "n_text_ctx": 448}
    for half in ("audio", "text"):
        sizes |= {f"n_{half}_state": width, f"n_{half}_head": heads, f"n_{half}_layer": layers}
    vocabulary = get_tokenizer(multilingual=True)
    suppressed = [-1, vocabulary.eot, *range(vocabulary.timestamp_begin + 1, sizes["n_vocab"])]
    audio = _noise(windows * _WINDOW_SECONDS)

    def transcribe(folder: str) -> None:
        options = {"temperature": 0.0, "language": "en", "sample_len": tokens, "suppress_tokens": list(suppressed)}
        result = mlx_whisper.transcribe(audio, path_or_hf_repo=folder, no_speech_threshold=None, **options)
        expect_tokens(sum(len(segment["tokens"]) for segment in result["segments"]), windows * tokens)

    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_documents(Path(folder), {"config.json": sizes})
        weights = models.randomized(Whisper(ModelDimensions(**sizes)), 16, mx.float16).parameters()
        mx.save_safetensors(f"{folder}/weights.safetensors", dict(tree_flatten(weights)))
        del weights
        yield Figure("transcribe 60 s", "ms", partial(milliseconds, transcribe, folder))


def qwen3_asr(tiny: bool) -> Iterator[Figure]:
    """The defaults of mlx-audio's configuration are the sizes of the 1.7B model."""
    from mlx_audio.stt.models.qwen3_asr.config import ModelConfig
    from mlx_audio.stt.models.qwen3_asr.qwen3_asr import Qwen3ASRModel

    marks = {257: "<|audio_pad|>", 258: "<|audio_start|>", 259: "<|audio_end|>", 260: "<|im_start|>"}
    sizes: dict = {"audio_token_id": 257, "audio_start_token_id": 258, "audio_end_token_id": 259}
    if tiny:
        sizes["audio_config"] = {"encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64}
        sizes["audio_config"] |= {"d_model": 64, "output_dim": 128, "downsample_hidden_size": 8}
        sizes["text_config"] = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128}
        sizes["text_config"] |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = ModelConfig.from_dict(sizes)
    model = models.randomized(Qwen3ASRModel(config), 4, mx.bfloat16, within="model.")
    documents = tokenizer.documents(config.text_config.vocab_size, special=marks)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.write_documents(Path(folder), documents | {"preprocessor_config.json": {"feature_size": 128}})
        model = Qwen3ASRModel.post_load_hook(model, Path(folder))
    audio, tokens = (_noise(2), _TINY_TOKENS) if tiny else (_noise(_WINDOW_SECONDS), _TOKENS)

    def transcribe() -> None:
        expect_tokens(model.generate(audio, max_tokens=tokens, language="English").generation_tokens, tokens)

    yield Figure("transcribe 30 s", "ms", partial(milliseconds, transcribe))
