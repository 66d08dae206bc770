"""Prove that the tasks of a megakernel neither race nor deadlock.

It follows each task's code through that task's own arguments, so it also holds where phases share their code.
"""

from collections.abc import Sequence
from typing import NoReturn

from backend_cuda.compiler.ir.analysis import LEAVES
from backend_cuda.compiler.ir.graph import Node, Unsupported
from backend_cuda.compiler.megakernel.body import OWN_ARGUMENTS, Access, Argument, Kind, Wait
from backend_cuda.compiler.megakernel.schedule import Phase
from backend_cuda.compiler.megakernel.tasks import Task


class InvalidSchedule(Unsupported):
    """A fault of the compiler's. The step runs op by op instead, and ``stats()`` says why."""


def verify(tasks: Sequence[Task]) -> None:
    """Raise unless each use of another phase's buffer follows the wait for it, and each wait is for an earlier task."""
    writers = {node: task.phase for task in tasks for node in task.phase.stores}
    earlier: set[Phase] = set()
    for task in tasks:
        awaited: set[Phase] = set()
        for event in task.code.events:
            if isinstance(event, Wait):
                awaited.update(_phases_of(event, task))
            else:
                _check_access(event, task, writers, awaited)
        for phase in task.phase.waits:
            if phase not in awaited:
                _fail(task, f"never waits for {phase.root}")
        for phase in awaited - earlier:
            _fail(task, f"waits for {phase.root}, which is not launched before it")
        earlier.add(task.phase)


def _phases_of(wait: Wait, task: Task) -> list[Phase]:
    """Read the arguments as ``wait_for_phases`` does."""
    first, phases = wait.first - OWN_ARGUMENTS, []
    for position in range(first, first + 2 * wait.phases, 2):
        counter, blocks = task.arguments[position : position + 2]
        if counter.kind != Kind.COUNTER or blocks != Argument(Kind.BLOCKS, counter.of):
            _fail(task, "waits on something other than a phase's counter and its blocks")
        phases.append(counter.of)
    return phases


def _check_access(access: Access, task: Task, writers: dict[Node, Phase], awaited: set[Phase]) -> None:
    node = task.arguments[access.argument - OWN_ARGUMENTS].of
    if node.op in LEAVES:
        return
    if node not in writers:
        _fail(task, f"reads {node}, which no phase stores")
    if writers[node] is not task.phase and writers[node] not in awaited:
        _fail(task, f"reads {node} before it has waited for it")


def _fail(task: Task, fault: str) -> NoReturn:
    raise InvalidSchedule(f"an invalid schedule, in which the phase of {task.phase.root} {fault}")
