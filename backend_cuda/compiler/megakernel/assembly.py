"""Turn a graph into a megakernel's source and its table of arguments. No GPU is needed."""

from collections.abc import Sequence

from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.ir.verify import verify
from backend_cuda.compiler.megakernel import dependencies, source
from backend_cuda.compiler.megakernel.body import OWN_ARGUMENTS
from backend_cuda.compiler.megakernel.parameters import Parameters
from backend_cuda.compiler.megakernel.schedule import Schedule
from backend_cuda.compiler.megakernel.table import Table
from backend_cuda.compiler.megakernel.tasks import Functions, write_tasks
from backend_cuda.compiler.passes.prepare import prepare
from backend_cuda.compiler.passes.stacking import stacked_parts
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu
from backend_cuda.tuning import megakernel as tuning

_ARGUMENT_GRAIN = 512
"""Bytes. Rounding the room for arguments up lets models of different depths have the same source."""


class Assembly:
    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        verify(outputs)
        parts = [stacked_parts(node) for node in prepare(outputs, gpu)]
        all_parts = [part for output in parts for part in output]
        verify(all_parts)

        self.schedule = Schedule(all_parts)
        self.parameters = Parameters(self.schedule.nodes, outputs)
        self.weights = [node for node in self.schedule.nodes if node.op == Op.WEIGHT]
        self.fixed_capacities = _fixed_lengths(self.schedule).intersection(self.parameters.capacities)
        """The graph's capacities that real buffers must have exactly. For any other, they may have any rows."""

        functions = Functions()
        self.tasks = write_tasks(self.schedule, functions, gpu)
        dependencies.verify(self.tasks)

        max_arguments = OWN_ARGUMENTS + max(len(task.arguments) for task in self.tasks)
        argument_bytes = ceil_div(8 * max_arguments, _ARGUMENT_GRAIN) * _ARGUMENT_GRAIN
        self.shared_bytes = argument_bytes + max(task.code.shared_bytes for task in self.tasks)
        if self.shared_bytes > gpu.shared_bytes:
            raise Unsupported("a sort or reduction too large for shared memory")
        self.source = source.write(functions, self.parameters, argument_bytes)
        if len(self.source) > tuning.MAX_SOURCE:
            raise Unsupported("a step whose code would take minutes to compile")

        results = iter(self.schedule.results)
        filled = [[next(results) for _ in output] for output in parts]
        fresh = [output for output in filled if output[0].op != Op.CACHE_WRITE]
        self.table = Table(self.tasks, self.parameters, fresh)


def _fixed_lengths(schedule: Schedule) -> set[int]:
    """Return the lengths that some phase walks to the end. Only attention stops at the rows in use."""
    lengths = {length for phase in schedule.phases if phase.root.op != Op.CACHE_WRITE for length in phase.root.shape}
    along_rows = (Op.REDUCE, Op.MATMUL, Op.ARGSORT)
    return lengths | {node.inputs[0].shape[-1] for node in schedule.nodes if node.op in along_rows}
