"""Give each phase its code and its arguments. Code is written once for all the phases that are alike."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.megakernel import phases
from backend_cuda.compiler.megakernel.body import Access, Argument, Kind, PhaseBody, Wait
from backend_cuda.compiler.megakernel.schedule import Phase, Schedule
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning

_ARGUMENTS = (Op.WEIGHT, Op.POOL, Op.INPUT, Op.INTEGER)  # Their attributes go into the table, not into the code.


@dataclass
class Code:
    """What alike phases have in common."""

    body: int
    blocks: int
    shared_bytes: int
    events: list[Wait | Access]
    arguments: list[Argument]
    """As they are for the phase that the code was written for."""
    positions: dict[Node | Phase, int]
    """Where that phase has each of its nodes and waits."""


@dataclass
class Task:
    """A phase as it is launched."""

    phase: Phase
    code: Code
    arguments: list[Argument]


class Functions:
    """The kernel's device functions: the number of each, by its text."""

    def __init__(self) -> None:
        self.bodies: dict[str, int] = {}
        self.stages: dict[str, int] = {}


def write_tasks(schedule: Schedule, functions: Functions, gpu: Gpu) -> list[Task]:
    """Return a task for each phase, and add the functions that they need."""
    level_bytes = Counter[int]()
    for phase in schedule.phases:
        level_bytes[phase.level] += phase.weight_bytes
    resident = tuning.RESIDENT_BLOCKS * gpu.processors
    written: dict[Hashable, Code] = {}
    tasks = []
    for phase in schedule.phases:
        # The GEMVs of one level run side by side, so they divide the GPU by the bytes that they read.
        gemv_blocks = resident * phase.weight_bytes // max(level_bytes[phase.level], 1)
        key = _signature(schedule, phase), gemv_blocks
        code = written.get(key)
        if code is None:
            code = written[key] = _write(schedule, phase, functions, gpu, gemv_blocks)
        tasks.append(Task(phase, code, _arguments(code, phase)))
    return tasks


def _write(schedule: Schedule, phase: Phase, functions: Functions, gpu: Gpu, gemv_blocks: int) -> Code:
    body = PhaseBody(schedule, phase, functions.stages)
    phases.write(body, gpu, gemv_blocks)
    number = functions.bodies.setdefault(body.text(), len(functions.bodies))
    positions = {each: i for i, each in enumerate(_operands(phase))}
    return Code(number, body.blocks, body.shared_bytes, body.events, list(body.arguments), positions)


def _operands(phase: Phase) -> list[Node | Phase]:
    return [*phase.nodes, *phase.waits]


def _arguments(code: Code, phase: Phase) -> list[Argument]:
    """Put the phase's own nodes and waits in the places of those that the code was written for."""
    operands = _operands(phase)
    return [
        Argument(kind, of if kind in (Kind.SCRATCH, Kind.ZEROS) else operands[code.positions[of]])
        for kind, of in code.arguments
    ]


def _signature(schedule: Schedule, phase: Phase) -> Hashable:
    """Return everything about the phase that its code depends on."""
    numbers = {each: i for i, each in enumerate(_operands(phase))}
    levels = sorted({each.level for each in phase.waits})

    def describe(node: Node) -> tuple[Any, ...]:
        if schedule.is_read(node, phase):
            return node.shape, node.dtype, numbers.get(schedule.storing[node])
        attrs = repr(node.attrs) if node.attrs and node.op not in _ARGUMENTS else None
        roles = phase.computes(node), node in phase.stores
        return node.shape, node.dtype, node.op, attrs, roles, *map(numbers.__getitem__, node.inputs)

    return *map(describe, phase.nodes), *(levels.index(each.level) for each in phase.waits)
