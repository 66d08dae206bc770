"""Assemble the code of one block from stages, with the barriers that they need.

A stage is a piece of code that the whole block runs. Stages are written in any order, even one inside another, and are
sorted afterwards. The code calls ``kernels/generated/``, and finds its block's number in a variable named ``block``.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any

from backend_cuda.compiler.codegen.index import Coords, Index, unflatten, variable
from backend_cuda.runtime.launch import ceil_div

THREADS = 256
"""As in ``kernels/generated/block.cuh``."""
WARPS = THREADS // 32
MAX_UNROLL = 4
"""Turns of a loop whose loads are in flight together. More only lengthens the code."""


@dataclass(eq=False)
class Stage:
    after: list["Stage"]
    """The stages whose shared memory it reads."""
    inline: bool
    """Inline stages share one C++ scope. Any other has its own."""
    numbers: Iterator[int]
    """For the names of its variables."""
    lines: list[str] = field(default_factory=list)
    known: dict[Any, str] = field(default_factory=dict)
    """The variable in scope that holds each expression, or each ``(node, coords)``."""
    level: int = -1
    """Stages run in order of level. A subclass raises it if the stage reads what the block must wait for."""
    depth: int = 0
    """How many barriers of its level come before it."""


class Body:
    def __init__(self) -> None:
        self.shared_bytes = 0
        self.blocks = 1
        self.stages: list[Stage] = []
        self._open: list[Stage] = []
        self._inline_numbers = count()
        self._next_thread = 0

    @property
    def current(self) -> Stage:
        return self._open[-1]

    def spread(self, counts: Sequence[int]) -> Coords:
        """Ask for a grid of ``counts`` blocks, and return this block's coordinates in it."""
        self.blocks = prod(counts)
        return unflatten(variable("block", self.blocks, uniform=True), counts)

    def reserve(self, size: int, alignment: int = 16) -> int:
        """Reserve ``size`` bytes of shared memory, and return their offset."""
        offset = ceil_div(self.shared_bytes, alignment) * alignment
        self.shared_bytes = offset + size
        return offset

    def shared_offset(self, offset: int) -> str:
        """Return how the current stage names an offset that :meth:`reserve` gave."""
        return str(offset)

    def shared_pointer(self, c_type: str, offset: int) -> str:
        return f"local<{c_type}>({self.shared_offset(offset)})"

    def name(self) -> str:
        """Return a name for a new variable of the current stage."""
        return f"v{next(self.current.numbers)}"

    def emit(self, *lines: str) -> None:
        self.current.lines += lines

    def let(self, c_type: str, text: str) -> str:
        """Return a variable that holds ``text``, the same one for the same text."""
        known = self.current.known
        if text not in known:
            known[text] = self.name()
            self.emit(f"const {c_type} {known[text]} = {text};")
        return known[text]

    def store(self, pointer: str, c_type: str, offset: Index, values: Sequence[str]) -> None:
        """Write neighbouring values as one vector."""
        vector = f"Vector<{c_type}, {len(values)}>"
        self.emit(f"*reinterpret_cast<{vector}*>({pointer} + {offset}) = {vector}{{{{{', '.join(values)}}}}};")

    @contextmanager
    def stage(self, *after: Stage, inline: bool = False) -> Iterator[Stage]:
        """Write a stage. Only ``inline`` stages can share variables."""
        stage = Stage(list(after), inline, self._inline_numbers if inline else count())
        self._open.append(stage)
        yield stage
        self.stages.append(self._open.pop())
        stage.level = max(each.level for each in (stage, *stage.after))
        stage.depth = max((each.depth + 1 for each in stage.after if each.level == stage.level), default=0)

    @contextmanager
    def scope(self, head: str, tail: str = "}") -> Iterator[None]:
        stage, known = self.current, dict(self.current.known)
        stage.lines.append(f"{head} {{")
        yield
        stage.lines.append(tail)
        stage.known = known

    def thread(self, busy: int) -> str:
        """Number the threads so that consecutive small loops, each for ``busy`` of them, run on different warps."""
        if busy > THREADS // 2:
            return "threadIdx.x"
        start = self._next_thread
        self._next_thread = (start + ceil_div(busy, 32) * 32) % THREADS
        return f"(threadIdx.x - {start}u) % {THREADS}u" if start else "threadIdx.x"

    @contextmanager
    def loop(self, extents: Sequence[int], width: int = 1) -> Iterator[list[Coords]]:
        """Share a box among the threads. Each turn has ``width`` elements, which are neighbours along the last axis."""
        runs, name = prod(extents) // width, self.name()
        turns = ceil_div(runs, THREADS)
        with self.scope(
            f'_Pragma("unroll {min(turns, MAX_UNROLL)}") for (u32 turn = 0, {name} = {self.thread(runs)}; '
            f"turn < {turns}; ++turn, {name} += {THREADS}) if ({name} < {runs})"
        ):
            yield [unflatten(variable(name, runs) * width + lane, extents) for lane in range(width)]

    @contextmanager
    def inside(self, coords: Sequence[Index], shape: Sequence[int]) -> Iterator[None]:
        """Skip the elements that a last, partial tile has beyond ``shape``."""
        tests = [f"{index} < {size}u" for index, size in zip(coords, shape, strict=True) if index.high >= size]
        with self.scope(f"if ({' && '.join(tests)})" if tests else ""):
            yield

    def text(self) -> str:
        """Return the statements of all stages, in order."""
        lines = []
        since_barrier: set[Stage] = set()
        for stage in sorted(self.stages, key=lambda stage: (stage.level, stage.depth)):
            barrier = self.wait_before(stage)
            if not barrier and since_barrier.intersection(stage.after):
                barrier = "__syncthreads();"
            if barrier:
                lines.append(barrier)
                since_barrier.clear()
            lines += stage.lines if stage.inline else self.out_of_line(stage)
            since_barrier.add(stage)
        return "\n".join(lines)

    def wait_before(self, stage: Stage) -> str | None:
        """Return the statement, if any, that waits for the stage's level. It must end in a barrier."""
        return None

    def out_of_line(self, stage: Stage) -> list[str]:
        """Return the statements that run a stage which is not inline."""
        return ["{", *stage.lines, "}"]
