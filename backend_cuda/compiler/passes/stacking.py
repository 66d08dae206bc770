"""Split an output that stacks many layers' states, so that each layer writes its own straight to its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from backend_cuda.compiler.ir.analysis import size_in_bytes
from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.passes.layout import is_one_row

_VECTOR_BYTES = 16


@dataclass
class _Run:
    """Neighbouring parts of an output. If there are several, they are ``count`` rows of ``source`` from ``start``."""

    first: Node
    source: Node | None
    start: int
    count: int = 1


def stacked_parts(output: Node) -> Sequence[Node]:
    """Return nodes that lie one after another in the output. Rows that were cut from one array stay together."""
    if output.op != Op.CONCATENATE or output.attrs["axis"] != 0:
        return [output]
    b = Builder()
    parts = [
        b.cut(run.source, 0, run.start, run.count) if run.source and run.count > 1 else run.first
        for run in _runs(output.inputs)
    ]
    return parts if _are_aligned(parts) else [output]


def _runs(parts: Sequence[Node]) -> list[_Run]:
    runs: list[_Run] = []
    for part in parts:
        row = part.inputs[0] if part.op == Op.RESHAPE else part
        if not is_one_row(row):
            runs.append(_Run(part, None, 0))
            continue
        source, start = row.inputs[0], row.attrs["starts"][0]
        if runs and runs[-1].source is source and runs[-1].start + runs[-1].count == start:
            runs[-1].count += 1
        else:
            runs.append(_Run(part, source, start))
    return runs


def _are_aligned(parts: Sequence[Node]) -> bool:
    """Say whether each part starts where the widest vectors that divide it can be stored."""
    start = 0
    for part in parts:
        if start % gcd(size_in_bytes(part), _VECTOR_BYTES):
            return False
        start += size_in_bytes(part)
    return True
