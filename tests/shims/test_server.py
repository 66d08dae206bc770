"""``mlx_lm.server``, with clients that crowd it and that hang up."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import islice

import mlx_lm
import numpy as np
import pytest
import servers
from tiny_checkpoint import write_tiny_checkpoint

PROMPTS = ["One", "One more", "And a third", "4", "Five, six", "Seven and eight", "nine", "Ten!"]
TOKENS = 40


class Server(servers.Server):
    @contextmanager
    def post(self, prompt, max_tokens=TOKENS, **options):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **options}
        with closing(HTTPConnection(servers.HOST, self.port, timeout=240)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            with connection.getresponse() as response:
                assert response.status == 200
                yield response

    def stream(self, *args, **options):
        """Yield the pieces of an answer. Closing the generator hangs up."""
        with self.post(*args, stream=True, **options) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]

    def answer(self, prompt):
        return "".join(self.stream(prompt))


@pytest.fixture
def checkpoint(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", bits=4)


@pytest.fixture
def server(backend, checkpoint):
    with Server("mlx_lm.server", checkpoint) as server:
        yield server


def test_one_client_then_eight_then_one_that_hangs_up(server, checkpoint, monkeypatch):
    monkeypatch.setenv("EDGE0_STEP", "0")
    model, tokenizer = mlx_lm.load(str(checkpoint))
    expected = [mlx_lm.generate(model, tokenizer, prompt, max_tokens=TOKENS) for prompt in PROMPTS]
    server.wait_until_listening()
    assert server.answer(PROMPTS[0]) == expected[0]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(server.answer, PROMPTS)) == expected

    with closing(server.stream(PROMPTS[1], 10**6, logit_bias={tokenizer.eos_token_id: -100})) as endless:
        assert len(list(islice(endless, 8))) == 8
        beside = server.stream(PROMPTS[2])
        begun = next(beside)
    assert begun + "".join(beside) == expected[2]
    assert server.answer(PROMPTS[1]) == expected[1]
    assert server.stop()["step"]["replays"] >= TOKENS


def test_each_client_gets_its_own_sampling_and_log_probabilities(server, checkpoint):
    model, tokenizer = mlx_lm.load(str(checkpoint))
    steps = list(mlx_lm.stream_generate(model, tokenizer, PROMPTS[0], max_tokens=12))
    text, chosen = "".join(step.text for step in steps), [step.logprobs[step.token].item() for step in steps]

    def ask(options):
        with server.post(PROMPTS[0], 12, **options) as response:
            return json.load(response)["choices"][0]

    server.wait_until_listening()
    for unbatched in ({}, {"seed": 1}):
        kinds = [{}, {}, {"logprobs": True}, {"temperature": 100.0}]
        with ThreadPoolExecutor(len(kinds)) as pool:
            plain, again, reported, hot = pool.map(ask, [kind | unbatched for kind in kinds])
        assert plain["text"] == again["text"] == reported["text"] == text != hot["text"]
        assert not plain.get("logprobs")
        np.testing.assert_allclose([each["logprob"] for each in reported["logprobs"]["content"]], chosen, atol=0.05)
