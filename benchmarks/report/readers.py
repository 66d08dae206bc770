"""Turn what each benchmark writes into runs. A file's kind is known by its contents."""

import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from results import Key, Run

from backend_cuda.synthetic.configs import CONFIGS

Report = dict[str, Any]

_VLLM_MODELS = {"llama-8b": "llama-3.1-8b"}
_VLLM_SUITES = {"": "vllm", "marlin": "vllm marlin"}
_VLLM_LABELS = {
    "decode": "decode",
    "decode_2k": "decode at 2k",
    "prefill": "prefill",
    "ms_64": "prompt of 64 (ms)",
    "ms_256": "prompt of 256 (ms)",
    "batch_8": "batch 8",
    "batch_32": "batch-32",
    "batch_64": "batch-64",
}


def read(text: str) -> list[Run]:
    """Return the runs in a JSON file, or in a log that has JSON among its lines. They have no commit yet."""
    readers = {
        "backends": _bench,
        "generation": _generation,
        "tier": _edge0,
        "microseconds": _kernels,
        "attention": _attention,
        "packages": _packages,
        "cold_start": _cold_start,
        "engine": _vllm,
    }
    runs: list[Run] = []
    for report in _reports(text):
        if kind := next((field for field in readers if field in report), None):
            runs += readers[kind](report)
    return [run for run in runs if run.figures]


def is_ours(run: Run) -> bool:
    return not set(run.figures) <= {"stock", *_VLLM_SUITES.values()}


def _reports(text: str) -> Iterator[Report]:
    for start in re.finditer(r"^\{", text, re.MULTILINE):
        try:
            yield json.JSONDecoder().raw_decode(text, start.start())[0]
        except json.JSONDecodeError:
            continue


def _skip(what: str, why: str) -> None:
    print(f"Skipped {what}: {why}", file=sys.stderr)


def _add(run: Run, suite: str, subject: str, figures: dict[str, Any]) -> None:
    for label, value in figures.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            _skip(f"{label} of {subject}", f"it is {value}")
        elif value >= 100:
            run.add(Key(suite, subject, label), round(value))
        else:
            run.add(Key(suite, subject, label), round(value, 1 if value >= 10 else 2))


def _software(report: Report) -> str:
    names = {"mlx": "MLX", "mlx_lm": "mlx-lm", "mlx_vlm": "mlx-vlm", "mlx_audio": "mlx-audio"}
    names |= {"mlx_whisper": "mlx-whisper", "mlx_embeddings": "mlx-embeddings", "mflux": "mflux"}
    return ", ".join(f"{name} {report[field]}" for field, name in names.items() if field in report)


def _bench(report: Report) -> Iterator[Run]:
    for backend, models in report["backends"].items():
        if backend not in ("cuda", "mlx"):
            _skip(f"the backend {backend}", "only the GPU is published")
            continue
        full = any("decode at 2k" in figures for figures in models.values())
        run = Run(report["card"], _software(report), "edge0-cuda bench" + (" --full" if full else ""))
        for model, figures in models.items():
            if model not in CONFIGS:
                _skip(model, "only the synthetic models are published")
                continue
            state = "compiling" if figures.pop("kernels compiled for it", 0) else "cached"
            if "first token (s)" in figures:
                figures[f"first token, {state} (s)"] = figures.pop("first token (s)")
            _add(run, "ours" if backend == "cuda" else "stock", model, figures)
        yield run


def _generation(report: Report) -> Iterator[Run]:
    model, bits, dtype = report["model"], report["bits"], report["dtype"]
    options = (f" --bits {bits}" if bits != "4" else "") + (f" --dtype {dtype}" if dtype != "bfloat16" else "")
    for suite, figures in report["generation"].items():
        command = f"python benchmarks/generation.py {model} {' '.join(figures)}{options}"
        run = Run(report["card"], _software(report), command)
        _add(run, suite, model + options, figures)
        yield run


def _edge0(report: Report) -> Iterator[Run]:
    figures = {}
    if "short_context" in report:
        figures["decode"] = report["short_context"]["decode_tok_s"]
    for answer in filter(None, (report.get("after_prefill"), report.get("long_context"))):
        figures[f"decode at {answer['prompt_tokens']}"] = answer["decode_tok_s"]
        figures[f"peak memory at {answer['prompt_tokens']} (GB)"] = answer["peak_memory_gb"]
    if "prefill_tok_s" in report:
        figures[f"prefill of {report['prefill_tokens']}"] = report["prefill_tok_s"]
    command = "python benchmarks/edge0_engine.py FOLDER"
    if "long_context" in report:
        command += f" --long-prompt {report['long_context']['prompt_tokens']}"
    run = Run(report["device"], _software(report), command)
    _add(run, "edge0", report["tier"], figures)
    yield run


def _kernels(report: Report) -> Iterator[Run]:
    card, _, software = report["card"].partition(", ")
    run = Run(card, software or _software(report), "python benchmarks/kernels.py --all")
    for case, times in report["microseconds"].items():
        _add(run, "kernels", case, times)
    yield run


def _attention(report: Report) -> Iterator[Run]:
    run = Run(report["card"], _software(report), "python benchmarks/attention.py")
    for suite in ("attention", "delta"):
        for case, times in report.get(suite, {}).items():
            _add(run, suite, case, times)
    yield run


def _packages(report: Report) -> Iterator[Run]:
    run = Run(report["card"], _software(report), "python benchmarks/packages")
    for case, rows in report["packages"].items():
        for figure, row in rows.items():
            _add(run, "packages", f"{case}: {figure}", {side: row[side] for side in row if side != "unit"})
    yield run


def _cold_start(report: Report) -> Iterator[Run]:
    run = Run(report["card"], _software(report), "python benchmarks/cold_start.py")
    for case, seconds in report["cold_start"].items():
        _add(run, "cold start", case, seconds)
    yield run


def _vllm(report: Report) -> Iterator[Run]:
    """Its lines name no card."""
    model, _, options = report["model"].partition(":")
    if "error" in report or options not in _VLLM_SUITES:
        _skip(f"vLLM's {report['model']}", "it failed" if "error" in report else "its settings are not the method's")
        return
    software = report["engine"].replace("vllm", "vLLM") + ("" if report["compiled"] else " without torch.compile")
    run = Run("", software, "vllm.LLM.generate")
    figures = {label: report[field] for field, label in _VLLM_LABELS.items() if field in report}
    _add(run, _VLLM_SUITES[options], _VLLM_MODELS.get(model, model), figures)
    yield run
