"""Decide which values are stored, and by which phase. Every other value is recomputed where it is read.

Time counts dependent phases. An *anchor* is a node that needs a phase of its own, so its readers come one tick later.
Elementwise ops on its result join that phase as an epilogue. Anything else is computed by its first readers, at no
cost in time, while a small side phase stores it for later ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import LAYOUT, LEAVES, ancestors, reduced_length, size
from backend_cuda.compiler.ir.graph import Node, Op, walk

HEAVY = (Op.GEMV, Op.ATTENTION, Op.DELTA_STATE, Op.GROUPS, Op.ASSIGN, Op.FILL)
STAGED_BYTES = 32 * 1024
"""Activations up to this size are copied to each block's shared memory."""

_STAGING_WORK = 256 * 500  # Instructions that each block of a product may spend on its activations.
_SMALL = 1 << 17
_COSTS = {
    "sin": 40,
    "cos": 40,
    "power": 60,
    "logaddexp": 40,
    "erf": 20,
    "tanh": 15,
    "exp": 8,
    "sigmoid": 6,
    "divide": 8,
}


@dataclass(eq=False)
class Phase:
    """Blocks that compute ``root``, then the ``epilogue``, and store some of those nodes."""

    root: Node
    time: int
    anchored: bool
    epilogue: list[Node] = field(default_factory=list)
    stores: list[Node] = field(default_factory=list)

    def computes(self, node: Node) -> bool:
        return node is self.root or node in self.epilogue


class Schedule:
    """``phases`` in launch order, the phase that is ``storing`` each node, and the node that fills each output."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.time: dict[Node, int] = {}
        self._heavy_time: dict[Node, int] = {}
        self._varies: dict[Node, bool] = {}
        self._home: dict[Node, Phase] = {}
        self._copies: dict[Node, Node] = {}
        self.phases: list[Phase] = []
        self.storing: dict[Node, Phase] = {}
        self.results: list[Node] = []
        for node in walk(outputs):
            self._visit(node)
        for node in outputs:
            self.results.append(self._result(node))
        self._store(walk(self.results))
        # A product may wait in its epilogue for a light phase of the same tick.
        self.phases.sort(key=lambda phase: (phase.time, phase.root.op == Op.GEMV, phase.root.op not in HEAVY))

    def is_read(self, node: Node, reader: Phase) -> bool:
        """Say whether ``reader`` loads the node, rather than computes it."""
        phase = self.storing.get(node)
        return bool(phase and phase is not reader and (phase.anchored or phase.time < reader.time))

    def _visit(self, node: Node, anchored: bool = False) -> None:
        if node.op == Op.GEMV:
            node.inputs = (self._activations(*node.inputs[:2]), *node.inputs[1:])
        time = self.time[node] = max((self.time[each] for each in node.inputs), default=0)
        self._heavy_time[node] = max((self._heavy_time[each] for each in node.inputs), default=0)
        self._varies[node] = node.op in (Op.INPUT, Op.INTEGER) or any(self._varies[each] for each in node.inputs)
        if anchored or self._is_anchor(node):
            self.phases.append(phase := Phase(node, time, anchored=True))
            self._home[node] = phase
            self.time[node] = time + 1
            if node.op in HEAVY:
                self._heavy_time[node] = time + 1
        elif home := self._joins(node):
            self._home[node] = home
            home.epilogue.append(node)
            self.time[node] = home.time + 1

    def _is_anchor(self, node: Node) -> bool:
        if node.op == Op.REDUCE:
            return size(node.inputs[0]) > (_SMALL if reduced_length(node) else 4096)
        if node.op == Op.ARGSORT:
            return node.shape[-1] > 512 or size(node) // node.shape[-1] >= 32
        if node.op == Op.CONCATENATE:
            return len(node.inputs) > 4 and size(node) <= _SMALL
        if node.op in (Op.DEQUANTIZE, Op.TAKE) and not self.time[node] and self._varies[node] and size(node) <= _SMALL:
            # Storing the embedding lets the first layer share its code with the others.
            return node.op == Op.DEQUANTIZE or (node.shape[-1:] > (256,) and node.dtype.size == 2)
        return node.op in HEAVY or (
            node.op == Op.MATMUL and (reduced_length(node) > 0 or self._unrolls_a_product(node))
        )

    def _unrolls_a_product(self, node: Node) -> bool:
        """Short products are unrolled where they are read, so the code of a chain of them would grow exponentially."""
        behind = ancestors(node.inputs, self._home.__contains__)
        return any(each.op == Op.MATMUL and each not in self._home for each in behind)

    def _joins(self, node: Node) -> Phase | None:
        homes = [self._home[each] for each in node.inputs if each in self._home]
        if node.op == Op.DELTA_OUTPUT:
            return homes[0]
        for phase in homes if node.op in (Op.MAP, Op.CAST, Op.RESHAPE) else ():
            others = [each for each in node.inputs if self._home.get(each) is not phase]
            late = phase.root.op == Op.GEMV
            ready = all(self._heavy_time[x] <= phase.time and self.time[x] <= phase.time + late for x in others)
            if ready and (late or phase.root.op not in HEAVY) and phase.root not in self._copies.values():
                return phase
        return None

    def _work(self, node: Node) -> int:
        """Estimate the instructions that compute all of ``node`` from stored values."""

        def cost(each: Node) -> int:
            if each in self._home or each.op in LEAVES or each.op in LAYOUT:
                return 0
            length = each.inputs[0].shape[-1] if each.op in (Op.REDUCE, Op.MATMUL, Op.ARGSORT) else 1
            return min(size(each), size(node)) * length * _COSTS.get(each.attrs.get("name", ""), 2)

        return sum(map(cost, ancestors([node], self._home.__contains__)))

    def _activations(self, x: Node, matrices: Node) -> Node:
        """Have a phase store a product's activations if they are too large, or too costly, for every block to make."""
        if x not in self._copies:
            fits = matrices.op != Op.GROUPS and size(x) // x.shape[0] * x.dtype.size <= STAGED_BYTES
            if fits and self._work(x) <= _STAGING_WORK * x.shape[0]:
                return x
            source = x
            while source.op == Op.RESHAPE:
                source = source.inputs[0]
            if source in self._home:
                return x
            self._copies[x] = Node(Op.RESHAPE, (x,), x.shape, x.dtype)
            self._visit(self._copies[x], anchored=True)
        return self._copies[x]

    def _result(self, node: Node) -> Node:
        """Return the node whose buffer is this output."""
        source = node
        while source.op == Op.RESHAPE:
            source = source.inputs[0]
        if node.op == Op.CACHE_WRITE:
            return node
        if source.op in (*LEAVES, Op.CACHE_WRITE) or source in self.results:
            self._visit(source := Node(Op.BROADCAST, (node,), node.shape, node.dtype))
        return source

    def _store(self, nodes: list[Node]) -> None:
        """Walk from readers to what they read, so that each node knows who needs it, and how late."""
        readers: defaultdict[Node, list[Node]] = defaultdict(list)
        last_read: defaultdict[Node, int] = defaultdict(int)
        results, staged = (
            set(self.results),
            {x for node in nodes if node.op == Op.GEMV for x in _reshapes(node.inputs[0])},
        )
        for node in reversed(nodes):
            phase = self._home.get(node)
            outside = [each for each in readers[node] if self._home.get(each) is not phase]
            is_idle = outside == readers[node] and node not in results and (node.op == Op.RESHAPE or node not in staged)
            if phase and node is not phase.root and _is_free(node) and is_idle:
                phase.epilogue.remove(node)
                del self._home[node]
                phase = None
            if not phase and (
                node in results or node.op == Op.CACHE_WRITE or self._worth_storing(node, last_read[node])
            ):
                self.phases.append(phase := Phase(node, self.time[node], anchored=False))
            if phase and (outside or node in results or not phase.anchored or phase.root.op == Op.DELTA_STATE):
                phase.stores.append(node)
                if node.op != Op.CACHE_WRITE:  # Its readers pick between the buffer and the new row themselves.
                    self.storing[node] = phase
            read = phase.time if phase and node.op != Op.CACHE_WRITE else max(last_read[node], self.time[node])
            for each in node.inputs:
                readers[each].append(node)
                last_read[each] = max(last_read[each], read)

    def _worth_storing(self, node: Node, last_read: int) -> bool:
        if last_read <= self.time[node] or node.op in LAYOUT or node.op in LEAVES or not self._varies[node]:
            return False
        if size(node) > _SMALL or (not self.time[node] and not mx.issubdtype(node.dtype, mx.floating)):
            return False
        return self._work(node) >= size(node) * (3 if self.time[node] else 40)


def _is_free(node: Node) -> bool:
    """Say whether a reader may as well redo the node: storing it would save no load."""
    widens = node.op == Op.CAST and node.dtype.size >= node.inputs[0].dtype.size
    return widens or node.op == Op.RESHAPE or node.attrs.get("name") in ("square", "negative", "abs")


def _reshapes(node: Node) -> Iterator[Node]:
    yield node
    while node.op == Op.RESHAPE:
        yield (node := node.inputs[0])
