"""The code of one phase: its arguments, its waits and its prefetches.

Phases that are alike share their code, so it names arrays only by their numbers among the block's arguments.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from backend_cuda.compiler.codegen import index
from backend_cuda.compiler.codegen.body import Body, Stage
from backend_cuda.compiler.codegen.index import Coords, flatten
from backend_cuda.compiler.codegen.values import Values
from backend_cuda.compiler.ir.analysis import size_in_bytes
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel.schedule import Phase, Schedule
from backend_cuda.runtime.launch import C_TYPES, ceil_div
from backend_cuda.tuning import megakernel as tuning

OWN_ARGUMENTS = 3
"""Every block's arguments start with its phase's body, first block and counter. See ``phase.cuh``."""


class Kind(Enum):
    # Of a node:
    POINTER = auto()
    INTEGER = auto()
    CAPACITY = auto()
    # Of a phase:
    COUNTER = auto()
    BLOCKS = auto()
    # The address of so many bytes, which the phase has to itself:
    SCRATCH = auto()
    ZEROS = auto()


class Argument(NamedTuple):
    kind: Kind
    of: Any


class Wait(NamedTuple):
    """A call of ``wait_for_phases``. From the argument ``first`` on, each phase has its counter and its blocks."""

    first: int
    phases: int

    def __str__(self) -> str:
        return f"wait_for_phases({self.first}, {self.phases});"


class Access(NamedTuple):
    """A use of the pointer that has this number among the arguments."""

    argument: int


class PhaseBody(Body):
    """Each wait comes just before the first stage that needs it, so other stages overlap the phases before this one.

    A stage that is not inline becomes one of the kernel's ``functions``, with its argument numbers and offsets as
    parameters, so that phases which need the same stage share it. That shortens the compile, and keeps a model's code
    within the GPU's instruction cache.
    """

    def __init__(self, schedule: Schedule, phase: Phase, functions: dict[str, int]) -> None:
        super().__init__()
        self.schedule, self.phase = schedule, phase
        self.arguments: dict[Argument, int] = {}
        self.prefetched: dict[Node, None] = {}
        """Small arrays to prefetch at the start."""
        self.events: list[Wait | Access] = []
        """In the order of the text."""
        self._functions = functions
        self._parameters = defaultdict[Stage, dict[str, str]](dict)
        self._accesses = defaultdict[Stage, dict[Access, None]](dict)
        self._pending = list(phase.waits)

    def argument(self, kind: Kind, of: Any) -> str:
        """Return how the current stage names the number of an argument."""
        number = self._number(kind, of)
        if kind == Kind.POINTER:
            self._accesses[self.current][Access(number)] = None
        return self._parameter(str(number))

    def shared_offset(self, offset: int) -> str:
        return self._parameter(f"LOCALS + {offset}")

    def text(self) -> str:
        """Call it once. By its last stage, the block has waited even for the phases that it does not read."""
        last = self.stages[-1]
        last.level = max([last.level, *(phase.level for phase in self._pending)])
        prefetches = [self._prefetch(node) for node in self.prefetched]
        return "\n".join([*prefetches, super().text()])

    def wait_before(self, stage: Stage) -> str | None:
        due = [phase for phase in self._pending if phase.level <= stage.level]
        self._pending = [phase for phase in self._pending if phase.level > stage.level]
        numbers = [self._number(kind, phase) for phase in due for kind in (Kind.COUNTER, Kind.BLOCKS)]
        waits = [Wait(numbers[0], len(due))] if due else []
        self.events += [*waits, *self._accesses[stage]]
        return str(waits[0]) if waits else None

    def out_of_line(self, stage: Stage) -> list[str]:
        parameters = self._parameters[stage]
        declared = ", ".join(f"u32 {name}" for name in ("block", *parameters.values()))
        definition = "\n".join([f"({declared}) {{", *stage.lines, "}"])
        number = self._functions.setdefault(definition, len(self._functions))
        return [f"stage{number}({', '.join(['block', *parameters])});"]

    def _prefetch(self, node: Node) -> str:
        size = size_in_bytes(node)
        each = ceil_div(size, tuning.PREFETCH_GRAIN * self.blocks) * tuning.PREFETCH_GRAIN
        return f"prefetch_slice({self._number(Kind.POINTER, node)}, {size}, {each}, block);"

    def _number(self, kind: Kind, of: Any) -> int:
        return self.arguments.setdefault(Argument(kind, of), OWN_ARGUMENTS + len(self.arguments))

    def _parameter(self, constant: str) -> str:
        if self.current.inline:
            return constant
        parameters = self._parameters[self.current]
        return parameters.setdefault(constant, f"p{len(parameters)}")


class PhaseValues(Values):
    """Loads what earlier phases have stored, and finds every array and integer among the block's arguments."""

    body: PhaseBody

    def is_from_another_phase(self, node: Node) -> bool:
        return self.body.schedule.is_read(node, self.body.phase)

    def is_loaded(self, node: Node) -> bool:
        return super().is_loaded(node) or self.is_from_another_phase(node)

    def load(self, node: Node, coords: Coords) -> str:
        if node.op in (Op.INPUT, Op.WEIGHT) and size_in_bytes(node) in tuning.PREFETCHED_BYTES:
            self.body.prefetched[node] = None
        return super().load(node, coords)

    def address(self, node: Node) -> str:
        """Return where the node lies, as a number. The stage then runs after the phase that stores it."""
        body = self.body
        if self.is_from_another_phase(node):
            body.current.level = max(body.current.level, body.schedule.storing[node].level)
        return f"argument({body.argument(Kind.POINTER, node)})"

    def pointer(self, node: Node, constant: bool = True) -> str:
        return f"global_pointer<{'const ' if constant else ''}{C_TYPES[node.dtype]}>({self.address(node)})"

    def integer(self, node: Node) -> str:
        return f"argument({self.body.argument(Kind.INTEGER, node)})"

    def capacity(self, buffer: Node) -> str:
        return f"u32(argument({self.body.argument(Kind.CAPACITY, buffer)}))"

    def store_all(self, neighbours: Sequence[Coords]) -> None:
        """Store what the phase keeps, at ``neighbours`` of the root. An epilogue keeps each element's position."""
        body, root = self.body, self.body.phase.root
        own = {root: [self.at(root, coords) for coords in neighbours]}
        for node in body.phase.epilogue:
            for i, root_coords in enumerate(neighbours):
                coords = index.reshape(root_coords, root.shape, node.shape)
                for each in node.inputs:
                    if each in own:
                        body.current.known[each, index.reshape(coords, node.shape, each.shape)] = own[each][i]
                own.setdefault(node, []).append(self.at(node, coords))
        offset = flatten(neighbours[0], root.shape)
        for node in body.phase.stores:
            body.store(self.pointer(node, constant=False), C_TYPES[node.dtype], offset, own[node])
