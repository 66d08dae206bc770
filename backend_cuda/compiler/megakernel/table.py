"""Lay out a megakernel's scratch buffer and counters, and the table from which each block loads its arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backend_cuda.compiler.ir.analysis import size_in_bytes
from backend_cuda.compiler.ir.graph import Node, Op, Unsupported
from backend_cuda.compiler.megakernel.body import OWN_ARGUMENTS, Argument, Kind
from backend_cuda.compiler.megakernel.parameters import Parameters
from backend_cuda.compiler.megakernel.tasks import Task
from backend_cuda.runtime.launch import ceil_div

CACHE_LINE = 128
"""Buffers and counters start on their own lines, so that no line is read before it is complete."""
_OFFSET_BITS = 52  # As in phase.cuh.


class _Entry(NamedTuple):
    """An argument is ``offset`` plus one of the bases of ``Parameters``."""

    base: int
    offset: int


class _Arena:
    def __init__(self, base: int, size: int) -> None:
        self.base, self.size = base, size

    def reserve(self, size: int) -> _Entry:
        start = self.size
        self.size += ceil_div(size, CACHE_LINE) * CACHE_LINE
        return _Entry(self.base, start)


class Table:
    """It starts with a word for each block, which says where its task's entries are, and how many.

    ``outputs`` has, for each fresh output, the nodes that lie one after another in it.
    """

    def __init__(self, tasks: Sequence[Task], parameters: Parameters, outputs: Sequence[Sequence[Node]]) -> None:
        self._parameters = parameters
        self._scratch = _Arena(parameters.scratch_base, CACHE_LINE)  # It is never empty.
        self._zeros = _Arena(parameters.counters_base, 0)
        self._counters = {task.phase: self._zeros.reserve(CACHE_LINE) for task in tasks}
        self._blocks = {task.phase: task.code.blocks for task in tasks}
        self._buffers: dict[Node, _Entry] = {}
        for number, parts in enumerate(outputs):
            offset = 0
            for part in parts:
                self._buffers[part] = _Entry(parameters.output_base(number), offset)
                offset += size_in_bytes(part)
        self.blocks = sum(self._blocks.values())
        self._weight_words: list[tuple[int, Node]] = []
        self._words = self._tabulate(tasks)
        self.scratch_bytes, self.counter_bytes = self._scratch.size, self._zeros.size
        if self.scratch_bytes >= 2**31:
            raise Unsupported("a step with over 2 GB of intermediate values")

    def words(self, addresses: dict[Node, int]) -> np.ndarray:
        """Return what ``load_arguments`` reads, given where each weight lies."""
        words = self._words.copy()
        positions = [position for position, _ in self._weight_words]
        words[positions] += np.array([addresses[weight] for _, weight in self._weight_words], np.uint64)
        return words

    def _tabulate(self, tasks: Sequence[Task]) -> np.ndarray:
        heads, entries, first_block = [], list[_Entry](), 0
        for task in tasks:
            start, count = self.blocks + len(entries), OWN_ARGUMENTS + len(task.arguments)
            heads.append(count << 32 | start)
            entries += [self._constant(task.code.body), self._constant(first_block), self._counters[task.phase]]
            for argument in task.arguments:
                if argument.kind == Kind.POINTER and argument.of.op == Op.WEIGHT:
                    self._weight_words.append((self.blocks + len(entries), argument.of))
                entries.append(self._entry(argument))
            first_block += task.code.blocks
        for_each_block = np.repeat(np.array(heads, np.uint64), [task.code.blocks for task in tasks])
        packed = np.array([base << _OFFSET_BITS | offset for base, offset in entries], np.uint64)
        return np.concatenate([for_each_block, packed])

    def _constant(self, value: int) -> _Entry:
        return _Entry(self._parameters.zero_base, value)

    def _entry(self, argument: Argument) -> _Entry:
        of = argument.of
        match argument.kind:
            case Kind.POINTER:
                return self._pointer(of)
            case Kind.INTEGER:
                return _Entry(self._parameters.integer_base(of.attrs["slot"]), 0)
            case Kind.CAPACITY:
                return _Entry(self._parameters.capacity_base(of.shape[2]), 0)
            case Kind.COUNTER:
                return self._counters[of]
            case Kind.BLOCKS:
                return self._constant(self._blocks[of])
            case Kind.SCRATCH:
                return self._scratch.reserve(of)
            case Kind.ZEROS:
                return self._zeros.reserve(of)

    def _pointer(self, node: Node) -> _Entry:
        if node.op == Op.INPUT:
            return _Entry(self._parameters.array_base(node.attrs["slot"]), node.attrs.get("offset", 0))
        if node.op == Op.POOL:
            return self._constant(node.attrs["address"])
        if node.op == Op.WEIGHT:
            return self._constant(0)
        if node not in self._buffers:
            self._buffers[node] = self._scratch.reserve(size_in_bytes(node))
        return self._buffers[node]
