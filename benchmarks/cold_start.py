"""Time first runs, each in a new process with empty kernel caches, on checkpoints with random weights.

A figure counts from the end of the package's import, so it includes loading the checkpoint.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_TEXT, _VISION = "smollm2-135m", "qwen3-vl-2b"
_PROMPT = "Tell me about the moon. " * 4
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1, "logit_bias": {5: -1.0}}
_SAMPLING = {"top_p": 0.9, "top_k": 40, "min_p": 0.05}
_TOKENS, _ITERATIONS = 8, 12
_NAME_LENGTH = 60

Events = Iterator[str]
"""A case yields a name as it reaches each point that is timed."""


def _answers(start: Callable[[float], Iterator[Any]], sampled: bool) -> Events:
    """``start`` takes a factor, by which it scales each setting of the sampler."""
    stream = start(1.0)
    next(stream)
    yield "first token"
    list(stream)
    yield f"{_TOKENS} tokens"
    if sampled:
        list(start(0.9))
        yield "again, with other settings"


def _scaled(settings: dict[str, Any], factor: float) -> dict[str, Any]:
    return {name: value if type(value) is dict else type(value)(value * factor) for name, value in settings.items()}


def _mlx_lm(folder: Path, sampled: bool) -> Events:
    from mlx_lm import load, stream_generate
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    def start(factor: float) -> Iterator[Any]:
        sampler = make_sampler(0.7 * factor, **_scaled(_SAMPLING | {"xtc_probability": 0.3}, factor))
        options = {"sampler": sampler, "logits_processors": make_logits_processors(**_scaled(_PENALTIES, factor))}
        return stream_generate(*loaded, _PROMPT, max_tokens=_TOKENS, **options if sampled else {})

    loaded = load(str(folder / _TEXT))
    yield from _answers(start, sampled)


def _mlx_vlm(folder: Path, name: str) -> Events:
    from mlx_vlm import load, stream_generate
    from PIL import Image

    from backend_cuda.synthetic.vlm_configs import PUBLISHED

    def start(factor: float) -> Iterator[Any]:
        options = _scaled({"temperature": 0.7} | _SAMPLING | _PENALTIES, factor)
        return stream_generate(*loaded, image + _PROMPT, images, max_tokens=_TOKENS, **options)

    loaded, image = load(str(folder / name)), PUBLISHED[name].image
    images = [Image.new("RGB", (448, 448), "teal")] if image else None
    yield from _answers(start, sampled=True)


def _training(folder: Path, kind: str, reached: Callable[[str], None]) -> None:
    """Run ``mlx_lm.lora`` with its defaults. It validates before the first iteration."""
    from mlx_lm import lora
    from mlx_lm.tuner.callbacks import TrainingCallback

    class Reporter(TrainingCallback):
        def on_train_loss_report(self, info: dict[str, Any]) -> None:
            if name := {1: "first iteration", 2: "second", _ITERATIONS: f"{_ITERATIONS}th"}.get(info["iteration"]):
                reached(name)

    with tempfile.TemporaryDirectory() as adapters:
        options = {"model": str(folder / _TEXT), "data": str(folder), "adapter_path": adapters, "train": True}
        options |= {"fine_tune_type": kind, "iters": _ITERATIONS, "steps_per_report": 1}
        args = SimpleNamespace(**vars(lora.build_parser().parse_args([])) | lora.CONFIG_DEFAULTS | options)
        model, tokenizer = lora.load(args.model)
        training, validation, _ = lora.load_dataset(args, tokenizer)
        lora.train_model(args, model, training, validation, Reporter())


def _each(events: Callable[..., Events], option: Any, folder: Path, reached: Callable[[str], None]) -> None:
    for name in events(folder, option):
        reached(name)


CASES: dict[str, tuple[str, Callable[[Path, Callable[[str], None]], None]]] = {
    "mlx-lm": ("mlx_lm", partial(_each, _mlx_lm, False)),
    "mlx-lm-sampled": ("mlx_lm", partial(_each, _mlx_lm, True)),
    "mlx-vlm": ("mlx_vlm", partial(_each, _mlx_vlm, _TEXT)),
    "mlx-vlm-image": ("mlx_vlm", partial(_each, _mlx_vlm, _VISION)),
    "lora": ("mlx_lm.lora", lambda folder, reached: _training(folder, "lora", reached)),
    "dora": ("mlx_lm.lora", lambda folder, reached: _training(folder, "dora", reached)),
}
"""Each has the module whose import is not timed, and the function that runs it."""


def _write_inputs(folder: Path, cases: list[str]) -> None:
    from backend_cuda.synthetic import checkpoints, models, vlm_configs, vlms
    from backend_cuda.synthetic.configs import CONFIGS

    checkpoints.write(folder / _TEXT, models.build(_TEXT), checkpoints.text_documents(CONFIGS[_TEXT]))
    if "mlx-vlm-image" in cases:
        vlms.write_checkpoint(folder / _VISION, vlm_configs.PUBLISHED[_VISION])
    for name in ("train", "valid"):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": f"{i:02} {_PROMPT}"}) + "\n" for i in range(8))
        )


def _work(case: str, folder: Path) -> None:
    """Run one case in this process."""
    import backend_cuda

    module, run = CASES[case]
    import_module(module)
    start, seconds, compiles = time.perf_counter(), {}, {}

    def reached(name: str) -> None:
        stats = backend_cuda.stats()
        seconds[name] = round(time.perf_counter() - start, 2)
        compiles[name] = {"ours": stats["cache"].get("compiles", 0), **stats.get("mlx_jit", {})}

    run(folder, reached)
    card = import_module("mlx.core").device_info().get("device_name", "")
    print("\n" + json.dumps({"card": card, "seconds": seconds, "compiles": compiles}))


def _spawn(*arguments: str, **variables: str) -> str:
    """Run this script again, and return its last line."""
    defaults = {"EDGE0_BACKEND": "cuda", "HF_HUB_OFFLINE": "1"}
    command, environment = [sys.executable, __file__, *arguments], defaults | dict(os.environ) | variables
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{process.stderr}")
    return process.stdout.rstrip().rpartition("\n")[2]


def _measure(folder: Path, case: str, side: str) -> dict[str, Any]:
    ours, theirs = folder / case / side / "kernels", folder / case / side / "mlx"
    caches = {"EDGE0_CACHE_DIR": str(ours), "MLX_PTX_CACHE_DIR": str(theirs), "CUDA_CACHE_DISABLE": "1"}
    backend = {"EDGE0_BACKEND": "mlx"} if side == "stock" else {}
    figures = json.loads(_spawn(case, "--work-in", str(folder), **caches, **backend))
    modules = sorted(str(path.relative_to(theirs).with_suffix(""))[:_NAME_LENGTH] for path in theirs.rglob("*.ptx"))
    lines = [f"  {name}: {seconds} s, {figures['compiles'][name]}" for name, seconds in figures["seconds"].items()]
    print("\n".join([f"{case}, {side}", *lines, *(f"    MLX compiled {name}" for name in modules)]), flush=True)
    return dict(figures, case=case, side=side, mlx_modules=modules)


def _report(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Give each case's first figure, as ``benchmarks/report`` reads it, and then all that was measured."""
    rows: dict[str, dict[str, float]] = {}
    for run in runs:
        name, seconds = next(iter(run["seconds"].items()))
        rows.setdefault(f"{run['case']}: {name}", {})[run["side"]] = seconds
    packages = {"mlx", *(CASES[run["case"]][0].partition(".")[0] for run in runs)}
    versions = {name: version(name) for name in sorted(packages)}
    return {"card": runs[0]["card"], **versions, "cold_start": rows, "runs": runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default, all of: {', '.join(CASES)}")
    parser.add_argument("--processes", type=int, default=len(CASES), help="cases that run side by side")
    parser.add_argument("--stock", action="store_true", help="also time stock MLX, which takes minutes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument("--write-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    cases = list(dict.fromkeys(args.cases or CASES))
    if unknown := set(cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    if args.write_in:
        return _write_inputs(args.write_in, cases)
    if args.work_in:
        return _work(cases[0], args.work_in)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.processes) as pool:
        _spawn(*cases, "--write-in", folder)
        pairs = [(case, side) for side in ("ours", "stock")[: 1 + args.stock] for case in cases]
        runs = list(pool.map(lambda pair: _measure(Path(folder), *pair), pairs))
    if args.json:
        args.json.write_text(json.dumps(_report(runs), indent=1))


if __name__ == "__main__":
    main()
