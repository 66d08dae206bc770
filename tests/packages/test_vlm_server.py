"""mlx-vlm's own server, with OpenAI's client and images."""

import base64
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
from servers import HOST, Server

from backend_cuda.synthetic import checkpoints, vlm_configs, vlms

mlx_vlm, openai = pytest.importorskip("mlx_vlm"), pytest.importorskip("openai")
Image = pytest.importorskip("PIL.Image")

TOKENS = 12
QUESTIONS = ["What is this?", "And this one, which is wider?", "Or this?"]


@pytest.fixture(params=["qwen3-vl-2b", "qwen3.5-35b-a3b"])
def checkpoint(request, tmp_path):
    """It is in float32, so that no rounding decides between two tokens."""
    published = vlm_configs.tiny(vlm_configs.PUBLISHED[request.param])
    published.config["text_config"]["tie_word_embeddings"] = False  # Or it would repeat one token.
    # Requests that mlx-vlm prefills together all get the first one's deepstack features, without us too.
    published.config["vision_config"]["deepstack_visual_indexes"] = []
    with mx.stream(mx.cpu):
        model, _ = vlms.build(published, bits=16)
        tiny_models.draw_weights(model)
        checkpoints.write(tmp_path / "model", model, vlms.documents(published))
    return tmp_path / "model"


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(len(QUESTIONS))]
    for number, path in enumerate(paths):
        Image.fromarray(
            np.random.default_rng(number).integers(256, size=(64, 64 + 32 * number, 3), dtype=np.uint8)
        ).save(path)
    return paths


def test_one_client_and_then_three(backend, checkpoint, images, uncompiled, monkeypatch):
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")

    def answer(question, image):
        url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        options = {"model": str(checkpoint), "max_tokens": TOKENS, "temperature": 0, "stream": True}
        chunks = client.chat.completions.create(messages=[{"role": "user", "content": content}], **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices).strip()

    def generated(question, image):
        prompt = mlx_vlm.apply_chat_template(processor, model.config, question, num_images=1)
        return mlx_vlm.generate(model, processor, prompt, [str(image)], max_tokens=TOKENS, temperature=0).text.strip()

    with Server("mlx_vlm.server", checkpoint) as server, openai.DefaultHttpxClient(trust_env=False) as direct:
        monkeypatch.setenv("EDGE0_STEP", "0")
        model, processor = mlx_vlm.load(str(checkpoint))
        expected = list(map(generated, QUESTIONS, images))
        assert len(set(expected)) == len(expected)
        client = openai.OpenAI(base_url=f"http://{HOST}:{server.port}/v1", api_key="unused", http_client=direct)
        server.wait_until_listening()
        assert answer(QUESTIONS[0], images[0]) == expected[0]
        with ThreadPoolExecutor(len(QUESTIONS)) as pool:
            assert list(pool.map(answer, QUESTIONS, images)) == expected
        stats = server.stop()
    assert stats["step"]["replays"] >= 2 * (TOKENS - 1) and stats["prompt"]["replays"]
