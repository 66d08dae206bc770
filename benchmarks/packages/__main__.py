"""Time other packages' models, and hand-written ones, beside stock MLX. The weights are random."""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from cases import CASES
from turns import Worker, reports

_SIDES = ("ours", "stock")
_PACKAGES = ("mlx", "mlx_lm", "mlx_vlm", "mlx_audio", "mlx_whisper", "mlx_embeddings", "mflux")


def _sides(argument: str) -> list[tuple[str, str]]:
    case, _, side = argument.partition(":")
    if case not in (*CASES, "all") or side not in ("", *_SIDES):
        raise argparse.ArgumentTypeError(f"expected all or one of {', '.join(CASES)}, then perhaps :ours or :stock")
    return [(name, each) for name in (CASES if case == "all" else [case]) for each in ([side] if side else _SIDES)]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/packages", description=__doc__)
    parser.add_argument("cases", nargs="*", type=_sides, metavar="CASE[:SIDE]", help=f"all, {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, help="write the figures here too, as they come")
    parser.add_argument("--tiny", action="store_true", help="try every case on the cpu backend, with tiny models")
    parser.add_argument("--profile", action="store_true", help="print where our side spends the host's time")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)), help="how many run at once")
    parser.add_argument("--memory", type=float, default=76, metavar="GB", help="the GPU memory that they share")
    parser.add_argument("--seconds", type=float, default=math.inf, help="give up what is unfinished by then")
    lock = Path(tempfile.gettempdir(), f"edge0-cuda-benchmark-{os.getuid()}.lock")
    parser.add_argument("--lock", type=Path, default=lock, help="a file that is locked while a figure is timed")
    return parser.parse_args()


def _versions() -> dict[str, str]:
    found = {name: next(metadata.distributions(name=name), None) for name in _PACKAGES}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def _describe(report: dict[str, Any]) -> str:
    def numbers(values: list[float]) -> str:
        return " ".join(f"{value:.4g}" for value in values)

    lines = [
        f"{report['value']:,.2f} {report['unit']} (samples {numbers(report['samples'])}; "
        f"warm-up {numbers(report['warm-up'])} s; peak {report['peak'] / 1e9:.1f} GB)"
    ]
    lines += [f"    {name}: {report[name]}" for name in ("counters of the warm-up", "counters") if report[name]]
    return "\n".join(lines + ([report["profile"]] if "profile" in report else []))


def main() -> int:
    args, began, failed = _arguments(), time.monotonic(), False
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinding kills the workers, of which some may be stopped.
    chosen = dict.fromkeys(pair for pairs in args.cases or [_sides("all")] for pair in pairs)
    workers = [Worker(case, side, args.tiny, args.profile) for case, side in chosen]
    results: dict[str, Any] = {**_versions(), "tiny": args.tiny, "packages": {}}
    for worker, report in reports(workers, args.processes, args.memory, args.seconds, args.lock):
        label = filter(None, (worker.case, report.get("figure"), report.get("column", worker.side)))
        print(f"[{time.monotonic() - began:3.0f} s] {' | '.join(label)}: {report.get('error') or _describe(report)}")
        sys.stdout.flush()
        if "error" in report:
            failed = True
            continue
        results["card"] = report["card"]
        row = results["packages"].setdefault(worker.case, {}).setdefault(report["figure"], {"unit": report["unit"]})
        row[report["column"]] = report["value"]
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    for case, rows in results["packages"].items():
        for figure, row in rows.items():
            columns = (f"{column} {value:,.2f}" for column, value in sorted(row.items()) if column != "unit")
            print(f"{case}, {figure} ({row['unit']}): {', '.join(columns)}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
