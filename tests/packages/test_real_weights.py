"""Published models give, through each package's own functions, what stock MLX gives on the CPU."""

import json
import re
from importlib import import_module

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact
from real_weights import INSTRUCT, folder_of
from twins import Twins


def test_smollm2_in_mlx_vlm(backend, stock):
    mlx_vlm, tiny_vlms = pytest.importorskip("mlx_vlm"), pytest.importorskip("tiny_vlms")
    model, processor = mlx_vlm.load(str(folder_of(INSTRUCT)), lazy=True)
    model.set_dtype(mx.float32)
    prompt = {"input_ids": mx.array([processor.encode("The capital of France is")]), "pixel_values": None}
    ours = exact(tiny_vlms.logits(model, prompt, 3))
    assert Twins.counted("replays", "step") >= 3 and Twins.counted("replays", "prompt") >= 1
    assert mlx_vlm.generate(model, processor, "The capital of France is", max_tokens=2).text.strip().startswith("Paris")
    with stock():
        expected = exact(tiny_vlms.logits(model, prompt, 3))
    np.testing.assert_allclose(ours, expected, atol=1e-3 * np.abs(expected).max())


_WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"final_layer_norm": "mlp_ln",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    r"_layer_norm": "_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"fc(\d)": r"mlp\1",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
}


def write_for_mlx_whisper(source, folder):
    """Convert a checkpoint of Transformers to mlx-whisper's format."""
    config, weights = json.loads((source / "config.json").read_text()), {}
    sizes = {"n_mels": config["num_mel_bins"], "n_vocab": config["vocab_size"]}
    for half, part, side in (("audio", "encoder", "source"), ("text", "decoder", "target")):
        sizes |= {f"n_{half}_state": config["d_model"], f"n_{half}_ctx": config[f"max_{side}_positions"]}
        sizes |= {f"n_{half}_head": config[f"{part}_attention_heads"], f"n_{half}_layer": config[f"{part}_layers"]}
    with mx.stream(mx.cpu):
        for name, array in mx.load(str(source / "model.safetensors")).items():
            for pattern, new in _WHISPER_NAMES.items():
                name = re.sub(pattern, new, name)
            weights[name] = array.swapaxes(1, 2) if array.ndim == 3 else array
        del weights["encoder.positional_embedding"]
        mx.save_safetensors(str(folder / "weights.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(sizes))


def test_whisper_tiny_in_mlx_whisper(backend, stock, tmp_path, monkeypatch):
    mlx_whisper = pytest.importorskip("mlx_whisper")
    write_for_mlx_whisper(folder_of("openai/whisper-tiny"), tmp_path)
    seconds = np.arange(3 * 16000) / 16000
    audio = (np.sin(2 * np.pi * 220 * seconds * (1 + seconds)) * np.sin(7 * seconds) ** 2).astype(np.float32)
    options = {"language": "en", "temperature": 0.0, "fp16": False, "sample_len": 8, "no_speech_threshold": None}
    options |= {"suppress_tokens": [-1, 50257], "without_timestamps": True}  # With no end, it takes every step.

    def transcribed():
        monkeypatch.setattr(import_module("mlx_whisper.transcribe").ModelHolder, "model", None)
        [segment] = mlx_whisper.transcribe(audio, path_or_hf_repo=str(tmp_path), **options)["segments"]
        return segment["tokens"], segment["avg_logprob"]

    tokens, logprob = transcribed()
    assert len(tokens) == 8 and Twins.counted("replays", "step") >= 4
    with stock():
        assert transcribed() == (tokens, pytest.approx(logprob, abs=1e-3))


def test_minilm_in_mlx_embeddings(backend, stock):
    mlx_embeddings = pytest.importorskip("mlx_embeddings")
    model, tokenizer = mlx_embeddings.load(str(folder_of("sentence-transformers/all-MiniLM-L6-v2")))
    texts = ["A cat sits on the mat.", "The kitten is lying on a rug, fast asleep.", "Interest rates rose."]

    def embedded():
        batches = (texts, texts[:1], texts[1:], texts)
        return [exact(mlx_embeddings.generate(model, tokenizer, each).text_embeds) for each in batches]

    ours = embedded()
    cat, kitten, rates = ours[0]
    assert cat @ kitten > cat @ rates + 0.3 and Twins.counted("replays", "prompt")
    np.testing.assert_array_equal(ours[0], ours[-1])
    with stock():
        np.testing.assert_allclose(np.concatenate(ours), np.concatenate(embedded()), atol=1e-4)
