"""Time a running `mlx_lm.server` or `edge0 serve` through the OpenAI client (pip install openai)."""

import argparse
import random
import string
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from openai import OpenAI


def ask(client: OpenAI, seed: int) -> tuple[int, float]:
    """Stream an answer of 64 to 256 tokens. Return the pieces that came, and the seconds until the first."""
    rng, began = random.Random(seed), time.perf_counter()
    text = "".join(rng.choices(string.ascii_lowercase + " ", k=rng.randint(20, 400)))
    chunks = client.chat.completions.create(
        model="default_model",
        messages=[{"role": "user", "content": text}],
        max_tokens=rng.randint(64, 256),
        temperature=0,
        stream=True,
    )
    times = [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
    return len(times), times[0] - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--streams", type=int, default=8, help="clients at once. Each sends two requests in a round")
    parser.add_argument("--rounds", type=int, default=3, help="the first ones include the server's compiles")
    args = parser.parse_args()
    client, requests = OpenAI(base_url=f"http://127.0.0.1:{args.port}/v1", api_key="none"), 2 * args.streams
    for turn in range(args.rounds):
        began, first = time.perf_counter(), 1000 * args.streams + turn * requests  # No prompt comes twice.
        with ThreadPoolExecutor(args.streams) as pool:
            pieces, waits = zip(*pool.map(partial(ask, client), range(first, first + requests)), strict=True)
        rate = sum(pieces) / (time.perf_counter() - began)
        print(f"{args.streams} streams: {rate:,.0f} tokens/s, median first token {median(waits):.2f} s", flush=True)


if __name__ == "__main__":
    main()
