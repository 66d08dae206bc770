"""The code of one phase: its arguments, its waits and its prefetches.

Phases that are alike share their code, so it names arrays only by their numbers in the block's arguments.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from backend_cuda.compiler.codegen import index
from backend_cuda.compiler.codegen.body import Body, Stage
from backend_cuda.compiler.codegen.index import Coords, flatten
from backend_cuda.compiler.codegen.values import Values
from backend_cuda.compiler.ir.analysis import size_in_bytes
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel.schedule import Phase, Schedule
from backend_cuda.runtime.launch import C_TYPES, ceil_div

OWN_ARGUMENTS = 3
"""The body, first block and counter of the phase. See ``kernels/megakernel/phase.cuh``."""
_PREFETCHED_BYTES = 2 << 20

Argument = tuple[str, Any]
"""``("pointer" | "integer" | "capacity" | "counter" | "blocks", node)`` or ``("scratch" | "zeros", bytes)``."""


class PhaseBody(Body):
    """Whatever does not need the latest phase runs before the wait for it.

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
        self._functions = functions
        self._parameters: defaultdict[Stage, dict[str, str]] = defaultdict(dict)
        self._loads: defaultdict[Stage, list[Node]] = defaultdict(list)
        self._awaited: dict[Phase, Node] = {}

    def argument(self, kind: str, value: Any) -> str:
        """Return how the current stage names the number of an argument."""
        return self._parameter(str(self._number(kind, value)))

    def shared_offset(self, offset: int) -> str:
        return self._parameter(f"LOCALS + {offset}")

    def wait_for(self, node: Node) -> None:
        """Put the current stage after the phase that stores the node."""
        self._loads[self.current].append(node)
        self.current.level = max(self.current.level, self.schedule.storing[node].time)

    def text(self) -> str:
        lines = []
        for node in self.prefetched:
            size = size_in_bytes(node)
            share = ceil_div(size, 1024 * self.blocks) * 1024
            lines.append(f"prefetch_share({self._number('pointer', node)}, {size}, {share}, block);")
        self._awaited = {self.schedule.storing[node]: node for stage in self.stages for node in self._loads[stage]}
        return "\n".join([*lines, super().text()])

    def wait_before(self, stage: Stage) -> str | None:
        due = [self._awaited.pop(phase) for phase in list(self._awaited) if phase.time <= stage.level]
        numbers = [self._number(kind, node) for node in due for kind in ("counter", "blocks")]
        return f"wait_for_phases({numbers[0]}, {len(due)});" if due else None

    def out_of_line(self, stage: Stage) -> list[str]:
        parameters = self._parameters[stage]
        declared = ", ".join(f"u32 {name}" for name in ("block", *parameters.values()))
        definition = "\n".join([f"({declared}) {{", *stage.lines, "}"])
        number = self._functions.setdefault(definition, len(self._functions))
        return [f"stage{number}({', '.join(['block', *parameters])});"]

    def _number(self, kind: str, value: Any) -> int:
        return self.arguments.setdefault((kind, value), OWN_ARGUMENTS + len(self.arguments))

    def _parameter(self, constant: str) -> str:
        if self.current.inline:
            return constant
        parameters = self._parameters[self.current]
        return parameters.setdefault(constant, f"p{len(parameters)}")


class PhaseValues(Values):
    """Loads what earlier phases have stored, and finds every array and integer among the block's arguments."""

    body: PhaseBody

    def is_loaded(self, node: Node) -> bool:
        return super().is_loaded(node) or self.body.schedule.is_read(node, self.body.phase)

    def load(self, node: Node, coords: Coords) -> str:
        if node.op in (Op.INPUT, Op.WEIGHT) and 64 < size_in_bytes(node) <= _PREFETCHED_BYTES:
            self.body.prefetched[node] = None
        return super().load(node, coords)

    def address(self, node: Node) -> str:
        """Return where the node lies, as a number. The stage then waits for the phase that stores it."""
        if self.body.schedule.is_read(node, self.body.phase):
            self.body.wait_for(node)
        return f"argument({self.body.argument('pointer', node)})"

    def pointer(self, node: Node, constant: bool = True) -> str:
        return f"global_pointer<{'const ' * constant}{C_TYPES[node.dtype]}>({self.address(node)})"

    def integer(self, node: Node) -> str:
        return f"argument({self.body.argument('integer', node)})"

    def capacity(self, buffer: Node) -> str:
        return f"u32(argument({self.body.argument('capacity', buffer)}))"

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
