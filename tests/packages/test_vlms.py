"""mlx-vlm's popular models are compiled whole, and give what they give with none of our patches."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact

import backend_cuda

tiny_vlms = pytest.importorskip("tiny_vlms")

STEPS = 3


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-3 * np.abs(expected).max())


def counted():
    """Return the counters of compiled calls, and start them again."""
    stats = backend_cuda.stats()
    backend_cuda.reset_stats()
    return {section: stats[section] for section in ("step", "prompt", "parts") if stats.get(section)}


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "qwen2_5_vl", "llava"]
)
def test_a_second_image_compiles_nothing(backend, stock, name):
    model = tiny_vlms.build(name, image=True)
    prompts = [
        tiny_vlms.prompt(name, 7 + seed, True, seed, 6 if name == "llava" else 6 + 2 * seed) for seed in range(2)
    ]
    ours = [exact(tiny_vlms.logits(model, prompts[0], STEPS))]
    counted()
    ours.append(exact(tiny_vlms.logits(model, prompts[1], STEPS)))
    counts = counted()
    assert counts["step"] == {"replays": STEPS + 1} and counts["prompt"]["replays"]
    assert "traces" not in counts["prompt"]
    if name.startswith("qwen3"):
        assert counts["prompt"] == {"replays": 2}  # The tower, and the language model.
    with stock():
        for prompt, logits in zip(prompts, ours, strict=True):
            assert_close(logits, exact(tiny_vlms.logits(model, prompt, STEPS)))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_chunks_that_cut_through_an_image(backend, stock, name):
    model, prompt = tiny_vlms.build(name, image=True), tiny_vlms.prompt(name, 40, image=True, patches=10)
    ours = exact(tiny_vlms.logits(model, prompt, 1, prefill_step_size=20))
    assert counted()["prompt"]["replays"] >= 3
    with stock():
        assert_close(ours, exact(tiny_vlms.logits(model, prompt, 1, prefill_step_size=20)))


@pytest.mark.parametrize("shared", [0, 2])
def test_gemma_4_whose_image_tokens_see_each_other(backend, stock, shared):
    model = tiny_vlms.build("gemma4", image=True, use_bidirectional_attention="vision", num_kv_shared_layers=shared)
    prompt = tiny_vlms.prompt("gemma4", 7, image=True)
    ours = exact(tiny_vlms.logits(model, prompt, STEPS))
    counts = counted()
    assert (counts["step"]["replays"], counts["prompt"]["replays"]) == (STEPS, 1)
    with stock():
        assert_close(ours, exact(tiny_vlms.logits(model, prompt, STEPS)))


def test_a_tower_takes_several_frames(backend, stock):
    tower, grid = tiny_vlms.build("qwen3_vl", image=True).vision_tower, mx.array([[2, 4, 6], [1, 6, 6]])
    pixels = mx.array(np.random.default_rng(0).random((84, 6 * tiny_vlms.PATCH**2), np.float32))

    def features():
        last, earlier = tower(pixels, grid)
        return np.stack([exact(each) for each in (last, *earlier)])

    ours = features()
    assert counted() == {"prompt": {"traces": 1, "replays": 3}}
    with stock():
        assert_close(ours, features())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.language_model.lm_head, "scales", model.language_model.lm_head.scales * 2),
        lambda model: setattr(model.language_model.args, "tie_word_embeddings", True),
        lambda model: setattr(model.vision_tower.blocks[1].norm1, "weight", mx.full(128, 3.0)),
        lambda model: model.vision_tower.deepstack_visual_indexes.pop(0),
    ],
    ids=["head", "tied", "tower", "deepstack"],
)
def test_a_change_to_qwen3_vl_is_noticed(cpu, stock, change):
    model, prompt = tiny_vlms.build("qwen3_vl", image=True), tiny_vlms.prompt("qwen3_vl", 7, image=True)
    before = exact(tiny_vlms.logits(model, prompt, 1))
    change(model)
    ours = exact(tiny_vlms.logits(model, prompt, 1))
    assert np.abs(ours - before).max() > 0.01
    with stock():
        assert_close(ours, exact(tiny_vlms.logits(model, prompt, 1)))


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4"])
def test_sequences_that_join_and_leave_a_batch(backend, stock, name):
    model = tiny_vlms.build(name, image=True)
    prompts = [tiny_vlms.prompt(name, 20 + 3 * seed, seed != 1, seed, 4 + 2 * seed) for seed in range(4)]
    lengths = [9, 4, 10, 5]
    ours = tiny_vlms.batch_log_probabilities(model, prompts, lengths)
    counts = counted()
    assert not any("declined" in reason or reason == "warm-up" for reason in counts["step"])
    assert counts["step"]["traces"] <= 5  # A prompt's last token, plain caches, and batches of 1, 2 and 4.
    with stock():
        np.testing.assert_allclose(ours, tiny_vlms.batch_log_probabilities(model, prompts, lengths), atol=2e-3)


@pytest.mark.parametrize("name", ["llama", "lfm2", "mistral3", "smolvlm", "mllama", "deepseek_v3", "nanbeige"])
def test_text_alone(backend, stock, name):
    model, prompt = tiny_vlms.build(name), tiny_vlms.prompt(name, 7) | {"image_sizes": mx.array([[48, 64]])}
    ours = exact(tiny_vlms.logits(model, prompt, STEPS))
    assert sum(each.get("replays", 0) for each in counted().values()) == STEPS + 2  # The prompt comes in two calls.
    with stock():
        assert_close(ours, exact(tiny_vlms.logits(model, prompt, STEPS)))


def test_hunyuan_s_steps_need_no_table_of_angles(backend, stock):
    model, prompt = tiny_vlms.build("hunyuan_vl"), tiny_vlms.prompt("hunyuan_vl", 7)
    ours = exact(tiny_vlms.logits(model, prompt, STEPS))
    assert counted()["step"]["replays"] == STEPS + 1
    with stock():
        assert_close(ours, exact(tiny_vlms.logits(model, prompt, STEPS)))
