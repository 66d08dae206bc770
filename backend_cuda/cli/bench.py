"""Time models beside stock MLX: published sizes with random weights, or your own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from backend_cuda.cli import CommandError, chart, checks, demo, select_backend
from backend_cuda.cli.errors import blaming
from backend_cuda.runtime.backend import VARIABLE
from backend_cuda.synthetic.configs import CONFIGS, HEADLINE

MODEL_HELP = f"a folder, a Hugging Face name, or one of: {', '.join(CONFIGS)}"
Figures = dict[str, dict[str, float]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", default=HEADLINE, help=MODEL_HELP)
    parser.add_argument("--full", action="store_true", help="add long contexts, top-p, a batch of 8 and LoRA")
    parser.add_argument("--no-stock", action="store_true", help="skip stock MLX, which compiles for minutes")
    parser.add_argument("--json", type=checks.output, help="write the figures to this file")
    parser.add_argument("--chart", type=checks.output, help="draw them in this PNG or SVG file (needs matplotlib)")


def load(name: str) -> Any:
    if name not in CONFIGS:
        return demo.load(name)[0]
    if not find_spec(f"mlx_lm.models.{CONFIGS[name]['model_type']}"):
        raise CommandError(f"{name} needs a newer mlx-lm")
    from backend_cuda.synthetic import models

    return models.build(name)


def run(args: argparse.Namespace) -> None:
    if args.chart:
        _check_chart(args.chart)
    backend = select_backend()

    import mlx.core as mx
    import mlx_lm

    from backend_cuda.cli import timing

    card = mx.device_info().get("device_name", "CPU")
    print(f"{card}, MLX {mx.__version__}, backend {backend}. Figures with no unit are tokens per second.")
    results: dict[str, Figures] = {backend: {}}

    def save() -> None:
        if args.json:
            report = {"card": card, "mlx": mx.__version__, "mlx_lm": mlx_lm.__version__, "backends": results}
            args.json.write_text(json.dumps(report, indent=1))

    for name in args.models:
        figures = results[backend][name] = {}
        print(name, flush=True)
        with nullcontext() if name in CONFIGS else blaming(f"run the model {name!r}"):
            for label, value in timing.measure(load(name), args.full):
                figures[label] = value
                print(timing.line(label, value), flush=True)
                save()  # A run that is cut short leaves what it has measured.
        mx.clear_cache()
    if backend != "mlx" and not args.no_stock:
        results["mlx"] = _stock(args.models)
        save()
    if args.chart:
        series = {chart.STOCK if name == "mlx" else chart.OURS: figures for name, figures in results.items() if figures}
        chart.draw(series, card, args.chart)


def _check_chart(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise CommandError("--chart needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"--chart cannot draw a {path.suffix} file. End its name with .png or .svg.")


def _stock(names: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "stock.json")
        command = [sys.executable, "-m", "backend_cuda.cli", "bench", "--json", str(report), "--", *names]
        child = subprocess.run(command, env=os.environ | {VARIABLE: "mlx"}, stderr=subprocess.PIPE, text=True)
        if child.returncode:
            print("\nStock MLX failed:", child.stderr.strip().rpartition("\n")[2])
            return {}
        return json.loads(report.read_bytes())["backends"]["mlx"]
