"""Time a model whose experts stream, on random tokens, beside the speed of the bus and the disk. Prints JSON.

edge0-cuda checkpoint 35b /tmp/edge0-35b --size full
EDGE0_BACKEND=cuda EDGE0_VRAM_GB=8 python benchmarks/streaming.py /tmp/edge0-35b
EDGE0_BACKEND=cuda EDGE0_VRAM_GB=4 EDGE0_HOST_GB=4 python benchmarks/streaming.py /tmp/edge0-35b --edge0
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

import backend_cuda
from backend_cuda.runtime import memory

_TOKENS = 30000
Feed = Callable[[list[int]], Any]


def load(folder: Path, edge0: bool) -> tuple[Feed, Feed]:
    """Return functions that start a context with a prompt, and add one token to it. mlx-lm's sampler draws its own."""
    if edge0:
        from edge0 import AutoEngine

        engine = AutoEngine.from_pretrained(str(folder))
        return lambda ids: (engine.reset(), engine.prefill(ids)), lambda ids: mx.eval(engine.step(*ids))

    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    model, steps = load_model(folder)[0], list[Iterator[Any]]()

    def prefill(ids: list[int]) -> None:
        prompt = mx.array([*ids, 0])  # mlx-lm decodes the last token of a prompt.
        steps[:] = [generate_step(prompt, model, max_tokens=-1, sampler=lambda _: mx.random.randint(0, _TOKENS, [1]))]
        next(steps[0])

    return prefill, lambda _: next(steps[0])


def timed(feed: Feed, calls: int, length: int, seed: int) -> dict[str, float]:
    """Greedy decoding on random weights would repeat the same experts, and flatter the caches."""
    tokens = np.random.default_rng(seed).integers(_TOKENS, size=(calls, length)).tolist()
    backend_cuda.reset_stats()
    began = perf_counter()
    for ids in tokens:
        feed(ids)
    seconds, counts = perf_counter() - began, backend_cuda.stats().get("experts", {})
    hits, misses = counts.get("gpu hits", 0), counts.get("gpu misses", 0)
    rates = {f"{tier}_gb_s": counts.get(f"{tier} bytes", 0) / seconds / 1e9 for tier in ("host", "disk")}
    return {"tok_s": calls * length / seconds, "gpu_hit_rate": hits / max(hits + misses, 1), **rates}


def link_speed() -> float:
    from cupy.cuda import runtime

    source, target = memory.pinned(32 << 20), memory.OnGpu(32 << 20, 0)
    began = perf_counter()
    for _ in range(32):
        runtime.memcpy(target.address, source.ctypes.data, source.size, runtime.memcpyHostToDevice)
    return 32 * source.size / (perf_counter() - began) / 1e9


def disk_speed(path: Path) -> float:
    """Read 1 GB at random, in pieces of 1 MB from 32 threads, past the page cache."""
    file, buffers = os.open(path, os.O_RDONLY | os.O_DIRECT), memory.pinned(32 << 20).reshape(32, -1)
    starts = (np.random.default_rng(0).integers(path.stat().st_size >> 20, size=(32, 32)) << 20).tolist()
    began = perf_counter()
    with ThreadPoolExecutor(32) as pool:
        total = sum(pool.map(lambda into, own: sum(os.preadv(file, [into], at) for at in own), buffers, starts))
    os.close(file)
    return total / (perf_counter() - began) / 1e9


@contextmanager
def watching_memory(results: dict[str, Any]) -> Iterator[None]:
    """Sample this process's GPU memory, context included, from the driver."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits", "-lms", "100"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(query, stdout=log) as sampler:
        try:
            yield
        finally:
            sampler.terminate()
        log.seek(0)
        own = [
            int(line.partition(",")[2]) for line in log.read().split("\n")[:-1] if line.startswith(f"{os.getpid()},")
        ]
        results["peak_gpu_gb"] = max(own) * 2**20 / 1e9 if own else None


def measure(args: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {"device": mx.device_info()["device_name"], "mlx": mx.__version__}
    shards = sorted(args.folder.glob("model*.safetensors"))
    with watching_memory(results):
        began = perf_counter()
        prefill, step = load(args.folder, args.edge0)
        results["load_s"] = perf_counter() - began
        timed(prefill, 1, args.prompt, 0)
        timed(step, 12, 1, 1)
        if args.cold:
            for path in shards:
                with path.open("rb") as file:
                    os.fdatasync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        results["prefill"] = timed(prefill, 2, args.prompt, 2)
        timed(step, 6, 1, 3)
        results["decode"] = timed(step, args.tokens, 1, 4)
        results["ram_gb"] = psutil.Process().memory_info().rss / 1e9
    results["link_gb_s"] = link_speed()
    return results | ({"disk_gb_s": disk_speed(shards[0])} if args.cold else {})


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a quantized MoE checkpoint")
    parser.add_argument("--edge0", action="store_true", help="load it with Edge0 instead of mlx-lm")
    parser.add_argument("--cold", action="store_true", help="drop its files from the page cache, and time the disk")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens to prefill (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=100, help="tokens to decode (default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        figures = measure(parse())
    print(json.dumps(figures, indent=2))
