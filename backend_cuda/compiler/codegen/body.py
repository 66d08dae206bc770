"""Assemble one phase's device function from steps, with the barriers and waits that they need.

A step is a piece of code that the whole block runs. Steps are written in any order and sorted afterwards, so that
whatever does not need the latest phase runs before the wait for it. In its text, ``@(...)`` marks the
numbers that differ between the phases that use it.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

from backend_cuda.compiler.codegen.index import Coords, Index, unflatten, variable
from backend_cuda.compiler.ir.graph import Node
from backend_cuda.compiler.megakernel.schedule import Phase, Schedule
from backend_cuda.runtime.launch import ceil_div

THREADS = 256
WARPS = THREADS // 32
OWN_ARGUMENTS = 3
"""The body, first block and counter of the phase. See ``kernels/megakernel/phase.cuh``."""

Argument = tuple[str, Any]
"""``("pointer" | "integer" | "capacity" | "counter" | "blocks", node)`` or ``("scratch" | "zeros", bytes)``."""


@dataclass(eq=False)
class Step:
    lines: list[str] = field(default_factory=list)
    known: dict[Any, str] = field(default_factory=dict)
    loads: dict[Node, None] = field(default_factory=dict)
    after: list["Step"] = field(default_factory=list)
    time: int = -1
    level: int = 0
    inline: bool = False


class Body:
    def __init__(self, schedule: Schedule, phase: Phase) -> None:
        self.schedule, self.phase = schedule, phase
        self.arguments: dict[Argument, int] = {}
        self.shared_bytes = 0
        self.blocks = 1
        self.early: dict[Node, None] = {}
        """Small arrays to prefetch at the start."""
        self._steps: list[Step] = []
        self._open: list[Step] = []
        self._names = self._rotation = 0

    @property
    def current(self) -> Step:
        return self._open[-1]

    def spread(self, counts: Sequence[int]) -> Coords:
        """Give the phase one block for each place in ``counts``, and return this block's."""
        self.blocks = prod(counts)
        return unflatten(variable("block", self.blocks, uniform=True), counts)

    def argument(self, kind: str, value: Any) -> str:
        """Return the number of an argument, adding it if it is new."""
        return f"@({self.arguments.setdefault((kind, value), OWN_ARGUMENTS + len(self.arguments))})"

    def reserve(self, size: int, alignment: int = 16) -> str:
        """Reserve ``size`` bytes of shared memory, and return their offset."""
        offset = ceil_div(self.shared_bytes, alignment) * alignment
        self.shared_bytes = offset + size
        return f"@(LOCALS + {offset})"

    def allocate(self, c_type: str, size: int) -> str:
        return f"local<{c_type}>({self.reserve(size)})"

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, *lines: str) -> None:
        self.current.lines += lines

    def let(self, c_type: str, text: str) -> str:
        """Return a variable that holds ``text``, the same one for the same text."""
        if text not in self.current.known:
            self.current.known[text] = name = self.name()
            self.emit(f"const {c_type} {name} = {text};")
        return self.current.known[text]

    def store(self, pointer: str, c_type: str, offset: Index, values: Sequence[str]) -> None:
        """Write neighbouring values as one vector."""
        vector = f"Vector<{c_type}, {len(values)}>"
        self.emit(f"*reinterpret_cast<{vector}*>({pointer} + {offset}) = {vector}{{{{{', '.join(values)}}}}};")

    @contextmanager
    def step(self, *after: Step, inline: bool = False) -> Iterator[Step]:
        """Write a step. Only ``inline`` steps can share variables."""
        self._open.append(step := Step(after=list(after), inline=inline))
        yield step
        self._steps.append(self._open.pop())
        times = [self.schedule.storing[node].time for node in step.loads] + [each.time for each in step.after]
        step.time = max(times, default=-1)
        step.level = max((each.level + 1 for each in step.after if each.time == step.time), default=0)

    @contextmanager
    def scope(self, head: str, tail: str = "}") -> Iterator[None]:
        step, known = self.current, dict(self.current.known)
        step.lines.append(f"{head} {{")
        yield
        step.lines.append(tail)
        step.known = known

    def thread(self, busy: int) -> str:
        """Number the threads so that consecutive small loops, each for ``busy`` of them, run on different warps."""
        start = self._rotation if busy <= THREADS // 2 else 0
        self._rotation = (start + ceil_div(busy, 32) * 32) % THREADS if busy <= THREADS // 2 else self._rotation
        return f"(threadIdx.x - {start}u) % {THREADS}u" if start else "threadIdx.x"

    @contextmanager
    def loop(self, extents: Sequence[int], width: int = 1) -> Iterator[list[Coords]]:
        """Share a box among the threads. Each turn has ``width`` places, which are neighbours along the last axis."""
        count, name = prod(extents) // width, self.name()
        unroll = min(ceil_div(count, THREADS), 4)
        with self.scope(
            f'_Pragma("unroll {unroll}") for (u32 turn = 0, {name} = {self.thread(count)}; '
            f"turn < {ceil_div(count, THREADS)}; ++turn, {name} += {THREADS}) if ({name} < {count})"
        ):
            yield [unflatten(variable(name, count) * width + lane, extents) for lane in range(width)]

    @contextmanager
    def inside(self, place: Sequence[Index], shape: Sequence[int]) -> Iterator[None]:
        """Skip places that a last, partial tile has beyond ``shape``."""
        tests = [f"{index} < {size}u" for index, size in zip(place, shape, strict=True) if index.high >= size]
        with self.scope(f"if ({' && '.join(tests)})" if tests else ""):
            yield

    def text(self, functions: dict[str, int]) -> str:
        """Return the statements, adding to ``functions`` those that they call. Call it once."""
        lines = []
        for node in self.early:
            size = prod(node.shape) * node.dtype.size
            share = ceil_div(size, 1024 * self.blocks) * 1024
            lines.append(f"prefetch_share({self.argument('pointer', node)}, {size}, {share}, block);")
        storing = self.schedule.storing
        awaited = {storing[node]: node for step in self._steps for node in step.loads}
        unsettled: set[Step] = set()
        for step in sorted(self._steps, key=lambda step: (step.time, step.level)):
            if due := [awaited.pop(phase) for phase in list(awaited) if phase.time <= step.time]:
                first, *_ = (self.argument(kind, node) for node in due for kind in ("counter", "blocks"))
                lines.append(f"wait_for_phases({first}, {len(due)});")
                unsettled.clear()
            elif unsettled.intersection(step.after):
                lines.append("__syncthreads();")
                unsettled.clear()
            lines += step.lines if step.inline else [_call("\n".join(step.lines), functions)]
            unsettled.add(step)
        return "\n".join(lines).replace("@", "")


def _call(text: str, functions: dict[str, int]) -> str:
    """Make a step a function of its argument numbers and offsets, so that phases which need the same step share it.

    That shortens the compile, and keeps a model's code within the GPU's instruction cache.
    """
    names, values = dict[str, int](), dict[str, int]()
    text = re.sub(r"\bv\d+\b", lambda match: f"v{names.setdefault(match[0], len(names))}", text)
    text = re.sub(r"@\((.*?)\)", lambda match: f"p{values.setdefault(match[1], len(values))}", text)
    parameters = "".join(f", u32 p{i}" for i in values.values())
    number = functions.setdefault(f"(u32 block{parameters}) {{\n{text}\n}}", len(functions))
    return f"step{number}({', '.join(['block', *values])});"
