"""Run a tiny 4-bit model of every architecture of mlx-lm and mlx-vlm, and write the compatibility page.

Each result is appended to a file as it comes. A second run with that file does only those that failed or are missing.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from textwrap import shorten
from unittest import mock

import numpy as np

TOLERANCE = 1e-3
PROMPT, STEPS = 6, 4
YES, BY_LAYER, NO = "yes", "by layer", "no"
VLM, IMAGE = "vlm:", "+image"
"""``vlm:llava`` names mlx-vlm's architecture, and ``vlm:llava+image`` the same with an image in its prompt."""


def _of_mlx_lm(name):
    """Return how to build the model, and how to get a sequence's logits and caches. Each seed has its own length."""
    import tiny_models
    from mlx_lm.models.cache import make_prompt_cache
    from oracle import exact

    def sequence(model, seed):
        cache = make_prompt_cache(model)
        lengths = [PROMPT + seed] + [1] * STEPS
        steps = [tiny_models.tokens(1, length, seed + number) for number, length in enumerate(lengths)]
        return np.concatenate([exact(model(tokens, cache=cache)) for tokens in steps], axis=1), cache

    return partial(tiny_models.build, name), sequence


def _of_mlx_vlm(name):
    import tiny_vlms
    from mlx_vlm.models.cache import make_prompt_cache
    from oracle import exact

    name, image = name.removeprefix(VLM).removesuffix(IMAGE), name.endswith(IMAGE)

    def sequence(model, seed):
        cache, prompt = make_prompt_cache(model.language_model), tiny_vlms.prompt(name, PROMPT + 1 + seed, image, seed)
        return exact(tiny_vlms.logits(model, prompt, STEPS, prompt_cache=cache)), cache

    return partial(tiny_vlms.build, name, image=image), sequence


def _leaves(caches):
    """Return the identities of the caches, and of those inside each."""
    found = set()
    for cache in caches:
        inner = cache if isinstance(cache, list | tuple) else getattr(cache, "caches", None)
        found |= _leaves(inner) if inner else {id(cache)}
    return frozenset(found - {id(None)})


@contextmanager
def _noting_runs(kind):
    """Count how often programs of this kind of call run on each set of caches."""
    runs, run = Counter(), kind.run

    def noted(call, *args, **kwargs):
        result = run(call, *args, **kwargs)
        runs[_leaves(call.cache)] += 1
        return result

    with mock.patch.object(kind, "run", noted):
        yield runs


def _extent(runs, caches, least):
    """Say whether one program served all the caches ``least`` times, or several did between them."""
    served = [each for each, count in runs.items() if each and count >= least]
    if not served or not _leaves(caches) <= frozenset().union(*served):
        return NO
    return YES if _leaves(caches) in served else BY_LAYER


def examine(name):
    """Return what becomes of one architecture on the active backend."""
    import mlx.core as mx

    import backend_cuda
    from backend_cuda.engine.prompt_call import Prompt
    from backend_cuda.engine.step_call import Step

    package, (build, sequence) = (
        ("mlx-vlm", _of_mlx_vlm(name)) if name.startswith(VLM) else ("mlx-lm", _of_mlx_lm(name))
    )
    selected = os.environ["EDGE0_BACKEND"]
    model, twin = build(), build()
    mx.disable_compile()  # On the CPU it needs a C++ compiler, and seconds.
    with mock.patch.dict(os.environ, EDGE0_STEP="0"), mx.stream(mx.cpu):
        expected = [sequence(twin, seed)[0] for seed in range(2)]
    if selected == "cuda":
        mx.enable_compile()
    first, _ = sequence(model, 0)
    backend_cuda.reset_stats()
    with _noting_runs(Step) as steps, _noting_runs(Prompt) as prompts:
        second, caches = sequence(model, 1)
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip((first, second), expected, strict=True)])
    extents = {"compiled": _extent(steps, caches, STEPS - 1), "prompt": _extent(prompts, caches, 1)}
    stats = backend_cuda.stats()
    counters = [key for section in ("parts", "step", "prompt") for key in stats.get(section, {})]
    reasons = [key.removeprefix("declined: ") for key in counters if "declined" in key and {*extents.values()} != {YES}]
    if {"traces", "invalidations"} & {*counters}:
        reasons.insert(0, "the second sequence is traced again")
    device = mx.device_info()["device_name"] if selected == "cuda" else "the cpu backend"
    return {
        "error": float(error),
        **extents,
        "note": "; ".join(dict.fromkeys(reasons)),
        "setting": f"{device}, MLX {mx.__version__}, {package} {version(package)}",
    }


def _serve(connection, function):
    for name in iter(connection.recv, None):
        try:
            connection.send(function(name))
        except Exception as error:
            connection.send({"failure": f"{type(error).__name__}: {error}"})


class Worker:
    """A process that takes one name at a time."""

    def __init__(self, function):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, function), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, name):
        self.name, self.since = name, time.monotonic()
        self.connection.send(name)

    def result(self, patience):
        """Return the result, or ``None`` if it may still come."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"failure": f"crashed with status {self.process.exitcode}"}
        return {"failure": f"no result in {patience:g} s"} if time.monotonic() - self.since > patience else None

    def stop(self):
        self.process.kill()
        self.process.join()


def survey(function, names, processes, patience):
    """Yield each name's result as it comes. A process is replaced after a failure, which may have broken it."""
    waiting, busy, idle = deque(names), [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                busy.append(idle.pop() if idle else Worker(function))
                busy[-1].give(waiting.popleft())
            wait([worker.connection for worker in busy], 0.2)
            for worker in list(busy):
                if (result := worker.result(patience)) is None:
                    continue
                busy.remove(worker)
                if "failure" in result:
                    worker.stop()
                else:
                    idle.append(worker)
                yield {"name": worker.name, "seconds": round(time.monotonic() - worker.since, 1), **result}
    finally:
        for worker in busy + idle:
            worker.stop()


def _row(result):
    name = f"`{result['name'].removeprefix(VLM)}`".replace(f"{IMAGE}`", "` with an image")
    note = shorten(result.get("failure", result.get("note")).replace("|", "/"), 160, placeholder=" ...")
    if "failure" in result:
        return f"| {name} | no | | | | {note} |"
    matches = "yes" if result["error"] <= TOLERANCE else f"no ({result['error']:.1e})"
    return f"| {name} | yes | {matches} | {result['compiled']} | {result['prompt']} | {note} |"


def _summary(package, results):
    results = [each for each in results if not each["name"].endswith(IMAGE)]
    ran = [each for each in results if "failure" not in each]
    matching = sum(each["error"] <= TOLERANCE for each in ran)
    steps, prompts = (Counter(each[key] for each in ran) for key in ("compiled", "prompt"))
    return f"""\
Of {len(results)} {package} architectures, {len(ran)} run, {matching} match the CPU.
{steps[YES]} get the compiled step, and {steps[BY_LAYER]} more get it by layer.
{prompts[YES]} get a compiled prompt, and {prompts[BY_LAYER]} more get it by layer.
Measured on {" and ".join(sorted({each["setting"] for each in ran})) or "nothing"}."""


def _table(results):
    rows = "\n".join(map(_row, sorted(results, key=lambda each: each["name"])))
    return f"""\
| Architecture | Runs | Matches the CPU | Compiled step | Compiled prompt | Note |
|---|---|---|---|---|---|
{rows}"""


def page(results):
    """Return the page for ``results``, in Markdown."""
    lm, vlm = ([each for each in results if each["name"].startswith(VLM) == wanted] for wanted in (False, True))
    return f"""# Compatibility

{_summary("[mlx-lm](#mlx-lm)", lm)}

{_summary("[mlx-vlm](#mlx-vlm)", vlm)}

Each is a tiny model with random 4-bit weights and float32 activations. It reads two short prompts of different
lengths, and decodes {STEPS} tokens after each. It matches if no logit differs by more than {TOLERANCE:g} of the largest
from that of the same model op by op on the CPU.

A call is [compiled](step-compiler.md) if one program runs all its layers, though a wrapper's own ops, such as the head,
may lie outside it. "By layer" is a program for each layer, or for its attention. The rest runs op by op, and the note
says why.

This page is generated: `python tests/compatibility.py results.jsonl docs/compatibility.md`.

## mlx-lm

`tests/tiny_models.py` names the few architectures that it cannot build.

{_table(lm)}

## mlx-vlm

These run in mlx-vlm's own `generate_step`. They are all that have a language model, less the few that `LEFT_OUT` in
`tests/tiny_vlms.py` names with its reasons. The rows with an image run the vision tower too, and are not counted above.

{_table(vlm)}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of JSON lines")
    parser.add_argument("page", type=Path)
    parser.add_argument("--only", nargs="*", metavar="NAME", help="run these, or none, even if they have a result")
    parser.add_argument("--package", choices=("mlx-lm", "mlx-vlm"), help="run only its architectures")
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--patience", type=float, default=60, help="seconds for one architecture (default: 60)")
    args = parser.parse_args()
    os.environ.setdefault("EDGE0_BACKEND", "cuda")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    results = {each["name"]: each for each in map(json.loads, lines)}
    names = (
        [name for name in architectures() if "error" not in results.get(name, {})] if args.only is None else args.only
    )
    if args.package:
        names = [name for name in names if name.startswith(VLM) == (args.package == "mlx-vlm")]
    for result in survey(examine, names, args.processes, args.patience):
        results[result["name"]] = result
        with args.results.open("a") as file:
            print(json.dumps(result), file=file)
        print(_row(result), f"{result['seconds']} s", flush=True)
        args.page.write_text(page(list(results.values())))
    args.page.write_text(page(list(results.values())))


def architectures():
    import backend_cuda

    backend_cuda.activate(os.environ["EDGE0_BACKEND"])  # Before MLX loads, so that a missing GPU gets its message.
    import tiny_models

    if not find_spec("mlx_vlm"):
        return tiny_models.ARCHITECTURES
    import tiny_vlms

    vlms = [name + IMAGE for name in tiny_vlms.WITH_IMAGE] + tiny_vlms.architectures()
    return [VLM + name for name in vlms] + tiny_models.ARCHITECTURES


if __name__ == "__main__":
    main()
