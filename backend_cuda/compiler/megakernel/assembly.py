"""Turn a schedule into one kernel's source and its table of arguments.

Layers that are alike share their code: a phase's body names its arrays only by argument number.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from backend_cuda.compiler.ir.analysis import ancestors, size
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported, walk
from backend_cuda.compiler.megakernel import phases
from backend_cuda.compiler.megakernel.body import OWN_ARGUMENTS, Argument, PhaseBody
from backend_cuda.compiler.megakernel.schedule import Phase, Schedule
from backend_cuda.compiler.passes.prepare import prepare, stacked_rows
from backend_cuda.runtime.launch import ceil_div
from backend_cuda.runtime.probe import Gpu

LINE = 128
"""Buffers and counters start on their own cache lines, so that no line is read before it is complete."""
MAX_SOURCE = 1 << 20
"""Characters of generated code. NVRTC takes about half a minute for this many."""

_MAX_PARAMETERS = 500  # Of 8 bytes, in the 4 KB that every driver allows.
_SLOT = 52  # The first bit of an entry's slot.
_OWN = ("table", "counters", "scratch", "used")
_HEADERS = (
    "generated/sort megakernel/gemv megakernel/groups megakernel/lane_attention megakernel/tensor_attention "
    "delta/delta_rule experts"
)


@dataclass
class Placed:
    """A phase as it is launched."""

    phase: Phase
    body: int
    blocks: int
    arguments: list[Argument]


class Assembly:
    """The kernel's parameters are the inputs in ``slots``, an output that it leaves alone, the ``fresh`` outputs, the
    ``_OWN`` addresses, how many bytes of ``used`` to clear, and the integers. The table holds the weights' addresses.
    """

    def __init__(self, outputs: Sequence[Node], gpu: Gpu) -> None:
        self.fresh = [node for node in outputs if node.op != Op.CACHE_WRITE]
        rows = [stacked_rows(node) for node in prepare(outputs, gpu)]
        self.schedule = schedule = Schedule([row for output in rows for row in output])
        results = iter(schedule.results)
        filled = [[next(results) for _ in output] for output in rows]
        self._filled = [output for output in filled if output[0].op != Op.CACHE_WRITE]
        nodes = walk(schedule.results)
        self.weights = [node for node in nodes if node.op == Op.WEIGHT]
        self.inputs = [node for node in nodes if node.op == Op.INPUT]
        self.pools = [node for node in nodes if node.op == Op.POOL]
        self.integers = [node for node in nodes if node.op == Op.INTEGER]
        self.slots = list(dict.fromkeys(node.attrs["slot"] for node in self.inputs))
        self.pointers = 1 + len(self.slots) + len(self.fresh)
        if self.pointers + len(_OWN) + len(self.integers) > _MAX_PARAMETERS:
            raise Unsupported(f"a step with over {_MAX_PARAMETERS} arguments and results")
        self.bodies: dict[str, int] = {}
        self._stages: dict[str, int] = {}
        self.placed: list[Placed] = []
        locals_bytes = self._write(gpu)
        self._locals = ceil_div(OWN_ARGUMENTS + max(len(each.arguments) for each in self.placed), 64) * 512
        self.shared_bytes = self._locals + locals_bytes
        if self.shared_bytes > gpu.shared_bytes:
            raise Unsupported("a sort or reduction too large for shared memory")
        if sum(map(len, (*self.bodies, *self._stages))) > MAX_SOURCE:
            raise Unsupported("a step whose code would take minutes to compile")
        self.blocks = sum(each.blocks for each in self.placed)
        self.scratch_bytes, self.counter_bytes = LINE, LINE * len(self.placed)
        self._table, self._weight_rows = self._tabulate()

    def table(self, addresses: Sequence[int]) -> np.ndarray:
        """Return the table that ``load_arguments`` reads, given where each of ``weights`` lies."""
        table, (rows, weights) = self._table.copy(), self._weight_rows
        table[rows] += np.array(addresses, np.uint64)[weights]
        return table

    def _write(self, gpu: Gpu) -> int:
        """Write one body for each shape of phase, and return the most shared memory that one needs."""
        together: defaultdict[int, int] = defaultdict(int)
        for phase in self.schedule.phases:
            together[phase.time] += weight_bytes(phase)
        written: dict[Any, tuple[int, int, list[tuple[str, Any]]]] = {}
        shared_bytes = 0
        for phase in self.schedule.phases:
            share = phases.RESIDENT * gpu.processors * weight_bytes(phase) // max(together[phase.time], 1)
            nodes, shape = self._signature(phase)
            if (shape, share) not in written:
                body = PhaseBody(self.schedule, phase, self._stages)
                phases.write(body, gpu, share)
                number = self.bodies.setdefault(body.text(), len(self.bodies))
                pattern = [(kind, [nodes.index(x)] if isinstance(x, Node) else x) for kind, x in body.arguments]
                written[shape, share] = number, body.blocks, pattern
                shared_bytes = max(shared_bytes, body.shared_bytes)
            number, blocks, pattern = written[shape, share]
            arguments = [(kind, nodes[x[0]] if isinstance(x, list) else x) for kind, x in pattern]
            self.placed.append(Placed(phase, number, blocks, arguments))
        return shared_bytes

    def _signature(self, phase: Phase) -> tuple[list[Node], tuple[Any, ...]]:
        """Return the nodes that the phase touches, and everything about them that its code depends on."""
        schedule = self.schedule
        nodes = list(ancestors([phase.root, *phase.epilogue], lambda node: schedule.is_read(node, phase)))
        numbers = {node: i for i, node in enumerate(nodes)}
        sources = list(dict.fromkeys(schedule.storing[node] for node in nodes if schedule.is_read(node, phase)))
        times = sorted({source.time for source in sources})

        def describe(node: Node) -> tuple[Any, ...]:
            if schedule.is_read(node, phase):
                source = schedule.storing[node]
                return node.shape, node.dtype, sources.index(source), times.index(source.time)
            attrs = None if node.op in (Op.WEIGHT, Op.POOL, Op.INPUT, Op.INTEGER) else repr(node.attrs)
            roles = phase.computes(node), node in phase.stores
            return node.shape, node.dtype, node.op, attrs, roles, *(numbers[each] for each in node.inputs)

        return nodes, tuple(map(describe, nodes))

    def _tabulate(self) -> tuple[np.ndarray, np.ndarray]:
        """Lay out the scratch buffer. Return the table, and which of its rows lack which weight's address."""
        zero, counters, scratch = range(self.pointers, self.pointers + 3)
        entries = {node: (self.slots.index(node.attrs["slot"]), node.attrs.get("offset", 0)) for node in self.inputs}
        entries |= dict.fromkeys(self.weights, (zero, 0))
        entries |= {node: (zero, node.attrs["address"]) for node in self.pools}
        entries |= {node: (scratch + 1 + i, 0) for i, node in enumerate(self.integers)}
        for i, output in enumerate(self._filled):
            starts = accumulate((size(row) * row.dtype.size for row in output), initial=0)
            entries |= {row: (len(self.slots) + 1 + i, start) for row, start in zip(output, starts, strict=False)}
        weights = {node: i for i, node in enumerate(self.weights)}
        numbers = {each.phase: i for i, each in enumerate(self.placed)}

        def reserve(kind: str, count: int) -> tuple[int, int]:
            slot, name = (scratch, "scratch_bytes") if kind == "scratch" else (counters, "counter_bytes")
            start = getattr(self, name)
            setattr(self, name, start + ceil_div(count, LINE) * LINE)
            return slot, start

        def entry(kind: str, value: Any) -> tuple[int, int]:
            if kind in ("scratch", "zeros"):
                return reserve(kind, value)
            if kind == "capacity":
                return zero, value.shape[2]
            if kind in ("counter", "blocks"):
                number = numbers[self.schedule.storing[value]]
                return (counters, LINE * number) if kind == "counter" else (zero, self.placed[number].blocks)
            if value not in entries:
                entries[value] = reserve("scratch", size(value) * value.dtype.size)
            return entries[value]

        spans, rows, lacking, first = [], list[tuple[int, int]](), [], 0
        for number, each in enumerate(self.placed):
            spans.append((OWN_ARGUMENTS + len(each.arguments)) << 32 | self.blocks + len(rows))
            rows += [(zero, each.body), (zero, first), (counters, LINE * number)]
            for kind, value in each.arguments:
                lacking += [(self.blocks + len(rows), weights[value])] if value in weights else []
                rows.append(entry(kind, value))
            first += each.blocks
        if self.scratch_bytes >= 2**31:
            raise Unsupported("a step with over 2 GB of intermediate values")
        heads = np.repeat(np.array(spans, np.uint64), [each.blocks for each in self.placed])
        table = np.concatenate([heads, np.array([slot << _SLOT | value for slot, value in rows], np.uint64)])
        return table, np.array(lacking, int).reshape(-1, 2).T

    @property
    def source(self) -> str:
        others = ("counters", "scratch", *(f"u64(i{i})" for i in range(len(self.integers))))
        choice = "".join(f"slot == {i + 1} ? {name} : " for i, name in enumerate(others))
        return "\n".join(
            [
                *(f'#include "{header}.cuh"' for header in _HEADERS.split()),
                f"constexpr int LOCALS = {self._locals};",
                *(f"__device__ __noinline__ void stage{i}{text}" for text, i in self._stages.items()),
                *(
                    f"__device__ __noinline__ void body{i}(const u32 block) {{\n{text}\n}}"
                    for text, i in self.bodies.items()
                ),
                f'extern "C" __global__ void __launch_bounds__(THREADS, {phases.RESIDENT}) KERNEL(',
                "const __grid_constant__ u64 first"
                + ", u64" * (self.pointers - 1)
                + "".join(f", int {name}_low, int {name}_high" for name in _OWN)
                + ", int used_bytes"
                + "".join(f", int i{i}" for i in range(len(self.integers)))
                + ", int timed) {",
                *(f"const u64 {name} = address({name}_low, {name}_high);" for name in _OWN),
                "clear_counters(used, used_bytes);",
                f"load_arguments(table, first, {self.pointers}, [=](u32 slot) {{ return {choice}0; }});",
                "const u32 block = blockIdx.x - u32(argument(1));",
                "switch (u32(argument(0))) {",
                *(f"case {i}: body{i}(block); break;" for i in self.bodies.values()),
                "}\nfinish_block(timed);\n}",
            ]
        )


def weight_bytes(phase: Phase) -> int:
    """Return the packed bytes that a product on the tensor cores reads, or 0 for another phase."""
    if phase.root.op != Op.GEMV:
        return 0
    return phase.root.shape[0] * sum(x.shape[-2] * x.shape[-1] * x.dtype.size for x in phase.root.inputs[2:])
