"""One side of one case. It warms each figure up beside the other workers, and times it in a turn of its own."""

import cProfile
import importlib.util
import io
import os
import pstats
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import mlx.core as mx
from cases import CASES
from figures import Figure, milliseconds

import backend_cuda

_TURN_SECONDS, _MOST_SAMPLES = 0.5, 9
_IDLE_MS, _IDLE_ROUNDS, _LONGEST_DRAIN = 0.5, 20, 3.0
"""While another process has work queued, the GPU answers an op only after a time slice of some milliseconds."""
_PROFILE_ROWS = 22
_UNUSED = ("torch", "torchvision", "torchaudio", "jax", "sklearn")
"""transformers spends seconds on importing these wherever they are installed."""


def _hide_unused_packages() -> None:
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if name in _UNUSED else find_spec(name, package)


def _wait_for_idle_gpu() -> None:
    deadline, quick = time.perf_counter() + _LONGEST_DRAIN, 0
    while quick < _IDLE_ROUNDS and time.perf_counter() < deadline:
        quick = quick + 1 if milliseconds(mx.eval, mx.arange(8)) < _IDLE_MS else 0


def _samples(figure: Figure) -> Iterator[float]:
    deadline = time.perf_counter() + _TURN_SECONDS
    for _ in range(_MOST_SAMPLES):
        yield figure.sample()
        if time.perf_counter() > deadline:
            return


def _counters() -> dict[str, Any]:
    """Return, and reset, the counters that tell what was compiled."""
    stats = backend_cuda.stats()
    backend_cuda.reset_stats()
    return {name: section for name, section in stats.items() if section and name not in ("backend", "reference")}


def _profile(figure: Figure) -> str:
    profile, text = cProfile.Profile(), io.StringIO()
    profile.runcall(figure.sample)
    table = pstats.Stats(profile, stream=text).strip_dirs()
    for order in ("tottime", "cumulative"):
        table.sort_stats(order).print_stats(_PROFILE_ROWS)
    return "\n".join(line for line in text.getvalue().splitlines() if line.strip())


def _measure(parent: Connection, figure: Figure, column: str, warm_ups: int, profile: bool) -> None:
    report: dict[str, Any] = {"figure": figure.name, "unit": figure.unit, "column": column}
    report["warm-up"] = [milliseconds(figure.sample) / 1000 for _ in range(warm_ups)]
    report["counters of the warm-up"] = _counters()
    parent.send("turn")
    parent.recv()
    _wait_for_idle_gpu()
    samples = list(_samples(figure))
    report |= {"value": median(samples), "samples": samples, "counters": _counters(), "peak": mx.get_peak_memory()}
    report |= {"profile": _profile(figure)} if profile else {}
    parent.send(report | {"card": mx.device_info().get("device_name", "CPU")})


def _run(parent: Connection, name: str, side: str, tiny: bool, profile: bool) -> None:
    case = CASES[name]
    if not case.may_need_torch:
        _hide_unused_packages()
    for figure in getattr(import_module(case.module), case.function)(tiny, *case.arguments):
        if side == "stock":
            runs = [] if figure.column else [("stock", min(figure.warm_ups, figure.stock_warm_ups), {})]
        else:
            runs = [(figure.column or "ours", figure.warm_ups, {})]
            runs += [("op by op", figure.warm_ups, {"EDGE0_STEP": "0"})] if figure.op_by_op else []
        for column, warm_ups, variables in runs:
            try:
                with mock.patch.dict(os.environ, variables):
                    _measure(parent, figure, column, warm_ups, profile and column in ("ours", "op by op"))
            except Exception:
                parent.send({"figure": figure.name, "column": column, "error": traceback.format_exc()})


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    connection = Connection(int(sys.argv[1]))
    _run(connection, *connection.recv())
