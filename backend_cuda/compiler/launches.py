"""Cut a decode step's graph at its calls, into as few megakernels as the dependencies allow, and run them in order.

A value that a later launch needs becomes an output of its megakernel and an input of that launch, unless it is cheaper
to compute again. Layers that are alike give pieces with the same source, so few kernels are compiled.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler import collectives, timeline
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.analysis import LAYOUT, LEAVES, ancestors
from backend_cuda.compiler.ir.graph import Node, Op, Runner, walk
from backend_cuda.runtime import turns
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.launch import Kernel
from backend_cuda.runtime.probe import Gpu

_HELD_BY_THE_HOST = (Op.INPUT, Op.WEIGHT, Op.CALL, Op.RESULT)
_CHEAP = (*LAYOUT, Op.MAP, Op.CAST, Op.CONCATENATE)
_END_A_CACHE_S_LENGTH = (Op.ATTENTION, Op.TOP_K, Op.QMM, Op.GATHER_QMM, Op.CALL, Op.RESULT)


class Piece(NamedTuple):
    """One megakernel. It takes the arrays of ``inputs``, by slot, and gives those of ``outputs``.

    Both are nodes of the whole graph. ``graph`` is a copy of the outputs that ends at the inputs.
    """

    inputs: list[Node]
    outputs: list[Node]
    graph: list[Node]


Launch = Piece | Node
"""A megakernel, or a node that MLX runs: a call, one of its results, or a view of an array that the host holds."""


def build(outputs: Sequence[Node], gpu: Gpu | None) -> Runner:
    """Return the graph's runner. With no GPU, the pieces run in plain MLX."""
    if gpu is None:
        build_piece: Callable[[Sequence[Node]], Runner] = reference.build
    else:
        from backend_cuda.compiler import megakernel

        build_piece = partial(megakernel.build, gpu=gpu)
    if not any(node.op == Op.CALL for node in walk(outputs)):
        return build_piece(outputs)
    return Launches(outputs, build_piece)


def kernels_of(runner: Runner) -> list[Kernel]:
    pieces = runner.runners if isinstance(runner, Launches) else [runner]
    return [each.kernel for each in pieces if hasattr(each, "kernel")]


def partition(outputs: Sequence[Node]) -> list[Launch]:
    """Return the launches that compute ``outputs``, in order."""
    return _Partition(outputs).launches


class _Partition:
    """Piece ``n`` computes what the calls after it need, so each node is computed as late as it can be."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        nodes = walk(outputs)
        self._order = {node: i for i, node in enumerate(nodes)}
        self._by_host = _run_by_the_host(nodes)
        self._repeated = _worth_repeating(nodes)
        self._after: dict[Node, int] = {}
        """How many pieces must have run before each node can start."""
        for node in nodes:
            earliest = self._ready_after if node in self._by_host else self._after.__getitem__
            self._after[node] = max(map(earliest, node.inputs), default=0)
        self._home: dict[Node, int] = {}
        """The first piece that computes each node."""
        self._exports = defaultdict[int, dict[Node, None]](dict)

        host_nodes = self._host_nodes(nodes, outputs)
        pieces = max(map(self._ready_after, [*outputs, *host_nodes]))
        wanted = defaultdict[int, list[Node]](list)
        for node in host_nodes:
            wanted[self._after[node] - 1] += [each for each in node.inputs if each not in self._by_host]
        wanted[pieces - 1] += [node for node in outputs if node not in self._by_host]
        for number in range(pieces):
            self._claim(number, wanted[number])

        self.launches: list[Launch] = []
        for number in range(pieces + 1):
            self.launches += [node for node in host_nodes if self._after[node] == number]
            if self._exports[number]:
                self.launches.append(self._piece(number))

    def _ready_after(self, node: Node) -> int:
        """Return how many pieces must have run before the host can have the node's array."""
        return self._after[node] + (node not in self._by_host)

    def _host_nodes(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
        """Return what the host runs. It makes a view only for a call or an output: a piece reads through views."""
        roots = [node for node in nodes if node.op in (Op.CALL, Op.RESULT)]
        needed = set(ancestors([*roots, *outputs], lambda node: node not in self._by_host))
        return [node for node in nodes if node in needed and node in self._by_host and node.op != Op.INPUT]

    def _is_read(self, node: Node, number: int) -> bool:
        """Say whether piece ``number`` takes the node as an input, rather than computes it."""
        if node.op in (Op.INPUT, Op.CALL, Op.RESULT):
            return True
        return self._home.get(node, number) < number and node not in self._repeated

    def _claim(self, number: int, wanted: Sequence[Node]) -> None:
        """Give the piece all that is behind ``wanted`` and has no piece yet."""
        new = [node for node in wanted if node not in self._home]
        for node in ancestors(new, lambda each: self._is_read(each, number)):
            if node.op in _HELD_BY_THE_HOST:
                continue
            if node.op == Op.DELTA_OUTPUT:  # One phase makes both this and the state.
                self._home.setdefault(node, self._home.get(node.inputs[0], number))
            home = self._home.setdefault(node, number)
            if self._is_read(node, number):
                self._exports[home][node] = None
        for node in wanted:
            self._exports[self._home[node]][node] = None

    def _piece(self, number: int) -> Piece:
        outputs = list(self._exports[number])
        nodes = list(ancestors(outputs, lambda each: self._is_read(each, number)))
        inputs = [node for node in nodes if self._is_read(node, number)]
        copies = {node: node for node in nodes if node.op in LEAVES}
        for slot, node in enumerate(inputs):
            copies[node] = Node(Op.INPUT, (), node.shape, node.dtype, {"slot": slot})
        for node in sorted(nodes, key=self._order.__getitem__):
            if node not in copies:
                operands = tuple(copies[each] for each in node.inputs)
                copies[node] = Node(node.op, operands, node.shape, node.dtype, node.attrs)
        return Piece(inputs, outputs, [copies[node] for node in outputs])


def _run_by_the_host(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes whose arrays the host can have without a megakernel."""
    found = set[Node]()
    for node in nodes:
        is_view = node.op in LAYOUT and node.inputs[0] in found
        if node.op in _HELD_BY_THE_HOST or node.op == Op.SCALAR or is_view:
            found.add(node)
    return found


def _worth_repeating(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes that every piece which reads them computes for itself.

    Those are views, what comes cheaply from weights and positions (masks, RoPE's angles), and whatever is as long as a
    KV cache. So a piece that reads a cache also writes its new row, even if an earlier piece has written the same.
    """
    constant, views, capacities = set[Node](), set[Node](), dict[Node, int]()
    for node in nodes:
        if node.op == Op.INPUT:
            is_constant = mx.issubdtype(node.dtype, mx.integer)
        else:
            is_constant = node.op in LEAVES or (node.op in _CHEAP and constant.issuperset(node.inputs))
        if is_constant:
            constant.add(node)
        if node.op in LAYOUT and not _is_part_of_a_sort(node):
            views.add(node)
        if node.op == Op.CACHE_WRITE:
            capacities[node] = node.shape[2]
        elif node.op not in _END_A_CACHE_S_LENGTH:
            for each in node.inputs:
                if capacities.get(each) in node.shape:
                    capacities[node] = capacities[each]
    return constant | views | set(capacities)


def _is_part_of_a_sort(node: Node) -> bool:
    """Top-k is far cheaper than the whole sort that it is cut from."""
    return node.op == Op.SLICE and node.inputs[0].op == Op.ARGSORT


class Launches:
    """Runs a graph that has calls.

    Megakernels must run one after another, since they share a workspace, and so must collectives. Queueing a launch
    sees to that, but costs the host more than all else. So one is queued only where the next does not depend on it.
    """

    def __init__(self, outputs: Sequence[Node], build_piece: Callable[[Sequence[Node]], Runner]) -> None:
        self.launches, self._outputs = partition(outputs), list(outputs)
        self.runners: list[Any] = [
            build_piece(each.graph) if isinstance(each, Piece) else None for each in self.launches
        ]
        nodes = walk(outputs)
        self._inputs = [(node, node.attrs["slot"]) for node in nodes if node.op == Op.INPUT]
        self._counts = Counter(f"launch: {node.attrs['name']}" for node in nodes if node.op == Op.CALL)
        megakernels = [i for i, runner in enumerate(self.runners) if hasattr(runner, "assembly")]
        communicating = [i for i, x in enumerate(self.launches) if isinstance(x, Node) and collectives.is_collective(x)]
        self._unqueued = {before for before, _ in self._linked(megakernels)} - self._before_growth(megakernels)
        self._after_a_flush = set(communicating) - {after for _, after in self._linked(communicating)}

    def _reads(self, number: int) -> Sequence[Node]:
        """Return the inputs that a launch's kernels are given."""
        launch, runner = self.launches[number], self.runners[number]
        if hasattr(runner, "assembly"):
            return [launch.inputs[slot] for slot in runner.assembly.parameters.array_slots]
        if isinstance(launch, Node) and collectives.is_collective(launch):
            return launch.inputs[: launch.attrs["sent"]]
        return launch.inputs

    def _linked(self, numbers: Sequence[int]) -> list[tuple[int, int]]:
        """Return the neighbours among those launches of which the second depends on the first in MLX's graph."""
        chosen, latest, found = set(numbers), dict[Node, int](), set[tuple[int, int]]()
        for number, launch in enumerate(self.launches):
            behind = max((latest.get(node, -1) for node in self._reads(number)), default=-1)
            if number in chosen:
                found.add((behind, number))
                behind = number
            latest |= dict.fromkeys(launch.outputs if isinstance(launch, Piece) else [launch], behind)
        return [pair for pair in pairwise(numbers) if pair in found]

    def _before_growth(self, megakernels: Sequence[int]) -> set[int]:
        """Return those after which the workspace may be replaced by a larger one, and the old one freed."""
        found, counter_bytes, scratch_bytes = set[int](), 0, 0
        for before, after in pairwise(megakernels):
            table, following = self.runners[before].assembly.table, self.runners[after].assembly.table
            counter_bytes = max(counter_bytes, table.counter_bytes)
            scratch_bytes = max(scratch_bytes, table.scratch_bytes)
            if following.counter_bytes > counter_bytes or following.scratch_bytes > scratch_bytes:
                found.add(before)
        return found

    def __call__(self, arrays: Sequence[mx.array], integers: Sequence[int]) -> list[mx.array]:
        for name, times in self._counts.items():
            count("step", name, times)
        values = {node: arrays[slot] for node, slot in self._inputs}
        with turns.turn.lock:
            try:
                self._run(values, integers)
            except BaseException:  # Each megakernel clears the counters of the one before, so none may be left out.
                mx.async_eval(list(values.values()))
                raise
        return [values[node] for node in self._outputs]

    def _run(self, values: dict[Node, mx.array], integers: Sequence[int]) -> None:
        returned = dict[Node, Sequence[mx.array]]()
        for number, launch in enumerate(self.launches):
            inputs = [values[each] for each in launch.inputs]
            if isinstance(launch, Piece):
                options = {"queue": False} if number in self._unqueued else {}
                values.update(zip(launch.outputs, self.runners[number](inputs, integers, **options), strict=True))
            elif launch.op == Op.CALL:
                if number in self._after_a_flush:
                    collectives.flush()
                returned[launch] = timeline.call(launch.attrs["name"], launch.attrs["function"], inputs)
                values[launch] = returned[launch][0]
            elif launch.op == Op.RESULT:
                values[launch] = returned[launch.inputs[0]][launch.attrs["index"]]
            else:
                values[launch] = reference.evaluate(launch, inputs)
