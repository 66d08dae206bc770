"""Unchanged Edge0 on seeded checkpoints. These tests need Edge0's own package."""

import gc
import json
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from threading import Thread
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import mlx.core as mx
import numpy as np
import pytest
from edge0_teacher import forced, widen
from processes import python, run

import backend_cuda
from backend_cuda.experts import budget
from backend_cuda.synthetic.edge0_tiers import TIERS

edge0 = pytest.importorskip("edge0")
pytestmark = pytest.mark.parametrize("tier", ["8b", "35b"])


@pytest.fixture
def engine(checkpoints, tier):
    return lambda **options: edge0.AutoEngine.from_pretrained(str(checkpoints(tier)), **options)


@cache
def on_stock_mlx(folder):
    path = folder.with_name(f"{folder.name}.npz")
    run(sys.executable, Path(__file__).parents[1] / "edge0_teacher.py", folder, path)
    return dict(np.load(path))


def distance(ours, stock):
    return np.linalg.norm(ours["logits"] - stock["logits"], axis=1) / np.linalg.norm(stock["logits"], axis=1)


def shared(ours, stock, key):
    """Return the fraction of the chosen experts that both chose."""
    return (ours[key][..., None] == stock[key][..., None, :]).any(-1).mean()


def test_logits_and_routes_match_stock_mlx(backend, engine, checkpoints, tier, capsys, monkeypatch):
    """Rounding decides a near tie now and then, moving the logits by about 1%. A missing adapter moves them more."""
    stock, ours = on_stock_mlx(checkpoints(tier)), forced(widen(engine()))
    modules, heads, top = {"8b": (153, 16, 8), "35b": (310, 33, 4)}[tier]
    printed = capsys.readouterr().out
    assert f"applied={modules} not_found=0 skipped=0" in printed and f"{heads} heads" in printed
    assert ours["routes"].shape[-1] == ours["predicted"].shape[-1] == top
    assert distance(ours, stock).max() < (0.04 if backend == "gpu" else 0.02)
    assert min(shared(ours, stock, "routes"), shared(ours, stock, "predicted")) > 0.98
    assert len(np.unique(ours["predicted"])) > 100
    assert backend_cuda.stats()["step"]["replays"] >= 3
    assert bool(backend_cuda.stats()["reference"]) == (backend == "reference")

    monkeypatch.setenv("EDGE0_STEP", "0")
    assert distance(forced(widen(engine())), stock).max() < 0.04
    assert distance(forced(widen(engine(lora=""))), stock).min() > 0.25
    gate_routed = distance(forced(widen(engine(prerouter=None))), stock)
    assert gate_routed[0] < 0.04 and np.median(gate_routed) > 0.1


def test_published_precision_stays_near_float32(backend, engine, checkpoints, tier):
    stock, ours = on_stock_mlx(checkpoints(tier)), forced(engine())
    assert distance(ours, stock).max() < 0.08
    assert min(shared(ours, stock, "routes"), shared(ours, stock, "predicted")) > 0.9


def greedy(engine, prompt, count=5):
    """Yield each token with the logits that chose it."""
    engine.reset()
    engine.prefill(prompt)
    logits = engine.next_logits()
    for _ in range(count):
        yield (token := logits.argmax().item()), logits.tolist()
        logits = engine.step(token)


def test_contexts_are_independent(backend, engine):
    first, second, prompts = engine(), engine(), ([5, 6, 7, 8], [300, 20, 100, 41])
    alone = [list(greedy(first, prompt)) for prompt in prompts]
    assert alone[0] != alone[1]
    interleaved = zip(*zip(greedy(first, prompts[0]), greedy(second, prompts[1]), strict=True), strict=True)
    assert list(map(list, interleaved)) == alone


def test_the_first_engine_of_a_process_is_compiled(backend, checkpoints, tier):
    source = f"""
        import backend_cuda, edge0
        engine = edge0.AutoEngine.from_pretrained({str(checkpoints(tier))!r})
        engine.prefill([5, 6])
        for token in range(3):
            engine.step(token)
        print(*backend_cuda.stats()["prompt"], *backend_cuda.stats()["step"])
        """
    assert python(source, EDGE0_BACKEND=backend_cuda.stats()["backend"]).stdout.endswith(
        "\ntraces replays warm-up traces replays\n"
    )


@pytest.mark.parametrize("host", [1, 0.05], ids=["in RAM", "on disk"])
def test_streamed_experts_give_the_resident_result(backend, engine, checkpoints, tier, host, tmp_path):
    resident = forced(widen(engine()))
    shutil.copytree(checkpoints(tier), tmp_path, dirs_exist_ok=True)  # Engines on the same files share their experts.

    def divide(room, dense, layers, least):
        return budget.Division(2, least * (host == 1), int(host * sum(layers[2:])))

    with mock.patch.object(budget, "divide", divide):
        built = widen(edge0.AutoEngine.from_pretrained(str(tmp_path)))
    backend_cuda.reset_stats()
    streamed, counts = forced(built), backend_cuda.stats()
    assert distance(streamed, resident).max() < 0.02 and shared(streamed, resident, "routes") > 0.99
    assert ("replays" in counts["step"]) == (host == 1 and backend == "gpu")
    assert ("disk reads" in counts.get("experts", ())) == (host < 1)
    store = weakref.ref(built._all_stream_layers[9]._store.streaming(9).store)
    built.close()
    gc.collect()
    assert store() is None


def test_a_compiled_step_is_never_stale(cpu, engine, monkeypatch):
    built, seen = engine(), []

    def last_logits():
        return list(greedy(built, [5, 6, 7, 8], 4))[-1]

    first = last_logits()
    monkeypatch.setenv("LING_HIDDEN_CLIP", "1"), monkeypatch.setenv("QWEN_HIDDEN_CLIP", "1")
    clipped = built.step(1).tolist()
    monkeypatch.undo()
    assert last_logits() == first and built.step(1).tolist() != clipped

    built.model.layers[-1].input_layernorm.weight *= 2
    built.step(1)
    assert backend_cuda.stats()["step"]["invalidations"] == 2
    norm = built.model.layers[0].input_layernorm
    built.model.layers[0].input_layernorm = lambda x: seen.append(x) or norm(x)
    last_logits()
    assert np.isfinite([each.sum().item() for each in seen]).sum() == 5


def test_sampler_draws_what_edge0s_own_does(backend, engine):
    from edge0 import sampling
    from edge0.config import GenerationConfig

    built, settings = engine(), GenerationConfig(repetition_penalty=3, max_new_tokens=6, seed=1)
    ours = built.generate([5, 6, 7, 8], settings)
    built.reset()
    with mock.patch("edge0.engine.base.sample", sampling.sample):
        assert built.generate([5, 6, 7, 8], settings) == ours


def test_sampler_keeps_the_tokens_that_it_keeps_on_the_cpu(gpu, tier):
    from edge0.sampling import _mask_logits

    values = np.random.default_rng(0).normal(0, 2, TIERS[tier](True).vocabulary).astype(np.float32)
    kept = np.isfinite(np.array(_mask_logits(mx.array(values), 0.7, 64, 0.95)))
    with mx.stream(mx.cpu):
        np.testing.assert_array_equal(kept, np.isfinite(np.array(_mask_logits(mx.array(values), 0.7, 64, 0.95))))


def test_serve_answers_requests_on_their_own_threads(backend, checkpoints, tier):
    from edge0.cli import main

    servers = Queue()

    def listen(*args):
        servers.put(server := ThreadingHTTPServer(*args))
        return server

    def ask(stream):
        request = {"messages": [{"content": "Hi"}], "max_tokens": 4, "seed": 1, "stream": stream}
        url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
        return build_opener(ProxyHandler({})).open(url, json.dumps(request).encode(), timeout=300).read().decode()

    with mock.patch.multiple("edge0.server.app", ThreadingHTTPServer=listen, _HAS_FLASK=False):
        Thread(target=main, args=[["serve", str(checkpoints(tier)), "--port", "0"]], daemon=True).start()
        with servers.get(timeout=120) as server, ThreadPoolExecutor(3) as clients:
            try:
                first, second, streamed = clients.map(ask, [False, False, True])
            finally:
                server.shutdown()
    assert json.loads(first)["choices"] == json.loads(second)["choices"]
    assert json.loads(first)["usage"]["completion_tokens"] == streamed.count('"content"') == 4


def test_command_line_needs_only_the_variable(backend, checkpoints, tier):
    command, flags = {"8b": ("chat", ["--no-lora"]), "35b": ("demo", ["--no-prerouter"])}[tier]
    arguments = [command, checkpoints(tier), "--prompt", "Hi", "--max-new", 1, *flags]
    process = run(sys.executable, "-m", "edge0", *arguments, EDGE0_BACKEND="cuda" if backend == "gpu" else "cpu")
    assert "# 1 tokens" in process.stderr
    assert ("[lora]" in process.stdout, "prerouter installed" in process.stdout) == (tier == "35b", tier == "8b")


def test_a_32k_prompt_runs_in_bounded_memory(gpu, engine):
    built, held, peaks = engine(), [], []

    def measure(*_):
        mx.synchronize()
        held.append(mx.get_active_memory())
        peaks.append(mx.get_peak_memory())

    mx.reset_peak_memory()
    built.prefill(np.random.default_rng(0).integers(500, size=32768).tolist(), on_progress=measure)
    assert np.isfinite(built.step(1).tolist()).all()
    cached = sum(cache.keys.nbytes + cache.values.nbytes for cache in built.cache if hasattr(cache, "keys"))
    assert held[-1] - held[0] < cached + (256 << 20)
    assert peaks[-1] - peaks[0] < 2 * cached + (2 << 30)


@pytest.mark.gpu
def test_after_warm_no_length_of_prompt_compiles(checkpoints, tier, tmp_path):
    folder, variables = str(checkpoints(tier)), {"EDGE0_BACKEND": "cuda", "EDGE0_CACHE_DIR": tmp_path / "cache"}
    run(sys.executable, "-m", "backend_cuda.cli", "warm", "--edge0", folder, "--context=150", **variables)
    source = f"""
        import backend_cuda, edge0
        engine = edge0.AutoEngine.from_pretrained({folder!r})
        for length in (1, 9, 65, 99, 137):
            engine.reset()
            engine.generate(list(range(length)), max_new_tokens=8)
        print(*backend_cuda.stats()["cache"])
        """
    assert python(source, **variables).stdout.splitlines()[-1] == "hits"
