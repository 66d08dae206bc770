"""``mlx_lm.server``, with clients that crowd it and that hang up."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import mlx_lm
import pytest
from tiny_checkpoint import write_tiny_checkpoint

SERVER = """
import sys, threading, json, os, backend_cuda
from mlx_lm.server import main

def report():
    sys.stdin.read()
    print(json.dumps(backend_cuda.stats()), flush=True)
    os._exit(0)

threading.Thread(target=report, daemon=True).start()
main()
"""
PROMPTS = ["One", "One more", "And a third", "4", "Five, six", "Seven and eight", "nine", "Ten!"]
TOKENS = 40


class Server:
    def __init__(self, checkpoint):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        command = [sys.executable, "-c", SERVER, "--model", str(checkpoint), "--port", str(self.port)]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def wait_until_listening(self):
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.1)

    def stream(self, prompt, max_tokens=TOKENS, **options):
        """Yield the pieces of an answer. Closing the generator hangs up."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True, **options}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=240)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            with connection.getresponse() as response:
                assert response.status == 200
                for line in response:
                    if line.startswith(b"data: {"):
                        yield json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]

    def answer(self, prompt):
        return "".join(self.stream(prompt))

    def stop(self):
        """Return the server's ``stats()``."""
        return json.loads(self.process.communicate()[0].splitlines()[-1])


@pytest.fixture
def checkpoint(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", bits=4)


@pytest.fixture
def server(backend, checkpoint):
    server = Server(checkpoint)
    with server.process:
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
