"""mlx-audio's models that decode token by token."""

import dataclasses
from importlib import import_module

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from oracle import exact

import backend_cuda
from backend_cuda.synthetic import checkpoints, tokenizer

asr = pytest.importorskip("mlx_audio.stt.models.qwen3_asr.qwen3_asr")
generate = pytest.importorskip("mlx_audio.lm.generate")

TOKENS = 8
MARKS = {257: "<|audio_pad|>", 258: "<|audio_start|>", 259: "<|audio_end|>", 260: "<|im_start|>"}
CONFIG = {
    "audio_token_id": 257,
    "audio_start_token_id": 258,
    "audio_end_token_id": 259,
    "audio_config": {"encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64, "d_model": 64}
    | {"output_dim": 128, "downsample_hidden_size": 8},
    "text_config": {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
}


def test_qwen3_asr(backend, stock, tmp_path, monkeypatch):
    with mx.stream(mx.cpu):
        tiny_models.draw_weights(model := asr.Qwen3ASRModel(asr.ModelConfig.from_dict(CONFIG)).eval())
    documents = tokenizer.documents(512, special=MARKS) | {"preprocessor_config.json": {"feature_size": 128}}
    checkpoints.write_documents(tmp_path, documents)
    model = asr.Qwen3ASRModel.post_load_hook(model, tmp_path)
    audio = np.random.default_rng(0).normal(0, 0.1, 2 * 16000).astype(np.float32)

    def log_probabilities():
        forced = iter(tiny_models.tokens(TOKENS + 1, 1))
        steps = model.stream_generate(audio, max_tokens=TOKENS, sampler=lambda _: next(forced), language="English")
        return np.stack([exact(logprobs) for _, logprobs in steps])

    ours, stats = log_probabilities(), backend_cuda.stats()
    assert len(ours) == TOKENS and stats["step"]["replays"] >= TOKENS and stats["prompt"]["replays"]
    with stock():
        monkeypatch.setattr(generate, "generation_stream", mx.default_stream(mx.cpu))
        np.testing.assert_allclose(ours, log_probabilities(), atol=2e-3)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "nemotron_h", "qwen3_next"])
def test_its_copies_of_language_models(backend, stock, name):
    module, caches = (import_module(f"mlx_audio.lm.models.{each}") for each in (name, "cache"))
    config = tiny_models.tiny_fields(filter(dataclasses.is_dataclass, vars(module).values()))
    config |= {"model_type": name} | tiny_models.OVERRIDES.get(name, {})
    with mx.stream(mx.cpu):
        tiny_models.draw_weights(model := module.Model(module.ModelArgs.from_dict(config)).eval())

    def logits():
        cache = caches.make_prompt_cache(model)
        return np.hstack(
            [exact(model(tiny_models.tokens(1, n, seed), cache=cache)) for seed, n in enumerate([20, 1, 1])]
        )

    ours, stats = logits(), backend_cuda.stats()
    assert (stats["prompt"]["replays"], stats["step"]["replays"]) == (1, 2)
    with stock():
        np.testing.assert_allclose(ours, logits(), atol=2e-3)
