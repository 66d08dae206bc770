"""Record a case, and judge a replay against the record."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from backend_cuda.parity import replay
from backend_cuda.parity.recording import Case, Tensor

_ULP = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_FLOAT32 = {"model": 2e-4, "checkpoint": 1e-3}
_MAX_SLACK = 4
"""In multiples of the tolerance. A recorder that is further from its own float32 is no standard."""


class Verdict(NamedTuple):
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def record(case: Case, checkpoint: Path | None = None, *, sum_in_float32: bool) -> Case:
    """Return ``case`` with its outputs.

    ``sum_in_float32`` is for MLX's CPU kernels, whose half-precision sums are off by several percent in some versions.
    """
    outputs = replay.run(case, checkpoint)
    if case.op == "quantize" or not any(each.dtype in replay.HALVES for each in outputs):
        return replace(case, outputs=outputs)
    wide = [Tensor.of(a.values, b.dtype) for a, b in zip(replay.run(case, wide=True), outputs, strict=True)]
    if sum_in_float32:
        return replace(case, outputs=wide)
    return replace(case, outputs=outputs, slack=float(np.nan_to_num(distance(wide, outputs))))


def check(case: Case, checkpoint: Path | None = None) -> Verdict:
    """Replay ``case``. Packing is judged by the share of bytes that differ."""
    outputs = replay.run(case, checkpoint)
    if [(each.dtype, each.data.shape) for each in outputs] != [(each.dtype, each.data.shape) for each in case.outputs]:
        return Verdict(np.inf, tolerance(case))
    if case.op == "quantize":
        ours, theirs = (np.hstack([each.data.view(np.uint8) for each in side]) for side in (outputs, case.outputs))
        return Verdict(float(np.mean(ours != theirs)), tolerance(case))
    return Verdict(distance(outputs, case.outputs), tolerance(case))


def tolerance(case: Case) -> float:
    """Return the largest error that two sound implementations can have between them."""
    if case.op == "quantize":
        return 0.0
    if ulp := _ULP.get(case.outputs[0].dtype):
        own = ulp * (6 if case.op == "model" else 1.5)
        return own + min(case.slack, _MAX_SLACK * own)
    return _FLOAT32.get(case.op, 3e-5)


def distance(outputs: list[Tensor], expected: list[Tensor]) -> float:
    """Return the worst element's error, relative to the largest element of its tensor. A NaN gives NaN."""
    pairs = ((a.values, b.values) for a, b in zip(outputs, expected, strict=True))
    with np.errstate(invalid="ignore"):
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
