"""Cut a graph into phases by the rules of ``passes/fusion.py``, and say what each stores and waits for.

A value that no phase stores is computed where it is read.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from backend_cuda.compiler.ir.analysis import LEAVES, ancestors
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.passes import fusion


@dataclass(eq=False)
class Phase:
    """Blocks that compute ``root``, then the ``epilogue``, and store some of those nodes."""

    root: Node
    level: int
    anchored: bool
    """Otherwise it is a side phase, and the readers at its own level compute its root for themselves."""
    epilogue: list[Node] = field(default_factory=list)
    stores: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list, repr=False)
    """All that it computes or loads."""
    waits: list["Phase"] = field(default_factory=list, repr=False)
    """The phases that must finish before it can."""

    def __str__(self) -> str:
        if self.root.op == Op.CACHE_WRITE:  # The buffer's own shape may be nominal.
            return f"{self.root.op}{list(self.root.inputs[1].shape)}"
        return " ".join([str(self.root), *(node.attrs["name"] for node in self.epilogue if node.op == Op.MAP)])

    def computes(self, node: Node) -> bool:
        return node is self.root or node in self.epilogue

    @property
    def weight_bytes(self) -> int:
        """The packed bytes that a GEMV reads, or 0 for another phase."""
        if self.root.op != Op.GEMV:
            return 0
        items, packed = self.root.shape[0], self.root.inputs[2:]
        return items * sum(each.shape[-2] * each.shape[-1] * each.dtype.size for each in packed)


class Schedule:
    """``phases`` in launch order, the phase that is ``storing`` each node, and the ``results`` that fill the outputs.

    The graph is left as it is. The schedule adds some nodes of its own, and so has copies of those that read them.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.phases: list[Phase] = []
        self.storing: dict[Node, Phase] = {}
        self.results: list[Node] = []
        self._facts = fusion.Facts()
        self._anchored: dict[Node, Phase] = {}
        self._staged: dict[Node, Node] = {}
        for node in self._add_graph(outputs):
            self.results.append(self._result(node))
        self.nodes = walk(self.results)
        self._choose_stores()
        # A GEMV may wait in its epilogue for a light phase of the same level.
        self.phases.sort(key=lambda phase: (phase.level, phase.root.op == Op.GEMV, phase.root.op not in fusion.HEAVY))
        for phase in self.phases:
            self._list_waits(phase)

    def is_read(self, node: Node, reader: Phase) -> bool:
        """Say whether ``reader`` loads the node from another phase, rather than computes it."""
        phase = self.storing.get(node)
        return phase is not None and phase is not reader and (phase.anchored or phase.level < reader.level)

    def _add_graph(self, outputs: Sequence[Node]) -> list[Node]:
        copies: dict[Node, Node] = {}
        for node in walk(outputs):
            inputs = [copies[each] for each in node.inputs]
            if node.op == Op.GEMV:
                inputs[0] = self._activations(inputs[0], inputs[1])
            is_unchanged = tuple(inputs) == node.inputs
            copies[node] = node if is_unchanged else Node(node.op, tuple(inputs), node.shape, node.dtype, node.attrs)
            self._add(copies[node])
        return [copies[node] for node in outputs]

    def _add(self, node: Node) -> None:
        """Make the node an anchor, part of an epilogue, or neither."""
        facts = self._facts
        level = facts.level[node] = max([0] + [facts.level[each] for each in node.inputs])
        facts.heavy_level[node] = max([0] + [facts.heavy_level[each] for each in node.inputs])
        if node.op in (Op.INPUT, Op.INTEGER) or not facts.varying.isdisjoint(node.inputs):
            facts.varying.add(node)
        rules = fusion.ANCHOR_RULES.get(node.op)
        if node in facts.staging_copies or (rules and any(rule(facts, node) for rule in rules)):
            self._anchored[node] = Phase(node, level, anchored=True)
            self.phases.append(self._anchored[node])
            facts.anchor_of[node] = node
            facts.level[node] = level + 1
            if node.op in fusion.HEAVY:
                facts.heavy_level[node] = level + 1
            return
        for anchor in filter(None, map(facts.anchor_of.get, node.inputs)):
            if any(rule(facts, node, anchor) for rule in fusion.EPILOGUE_RULES):
                self._anchored[anchor].epilogue.append(node)
                facts.anchor_of[node] = anchor
                facts.level[node] = facts.level[anchor]
                return

    def _activations(self, x: Node, matrices: Node) -> Node:
        """Return what a GEMV reads: ``x``, or a copy that a phase stores."""
        if x not in self._staged and fusion.needs_staging_copy(self._facts, x, matrices):
            self._staged[x] = Node(Op.RESHAPE, (x,), x.shape, x.dtype)
            self._facts.staging_copies.add(self._staged[x])
            self._add(self._staged[x])
        return self._staged.get(x, x)

    def _result(self, node: Node) -> Node:
        """Return the node whose buffer is this output. One that lies elsewhere already is copied."""
        if node.op == Op.CACHE_WRITE:
            return node
        source = fusion.without_reshapes(node)
        if source.op in (*LEAVES, Op.CACHE_WRITE) or source in self.results:
            source = Node(Op.BROADCAST, (node,), node.shape, node.dtype)
            self._add(source)
        return source

    def _choose_stores(self) -> None:
        """Walk from readers to what they read, so that each node knows who needs it, and how late."""
        facts, results = self._facts, set(self.results)
        activations = {fusion.without_reshapes(node.inputs[0]) for node in self.nodes if node.op == Op.GEMV}
        readers = defaultdict[Node, list[Node]](list)
        last_read = defaultdict[Node, int](int)
        for node in reversed(self.nodes):
            anchor = facts.anchor_of.get(node)
            phase = self._anchored[anchor] if anchor else None
            outside = [each for each in readers[node] if facts.anchor_of.get(each) is not anchor]
            ends_epilogue = node is not anchor and outside == readers[node]
            is_needed_as_it_is = node in results or node in activations
            if phase and ends_epilogue and not is_needed_as_it_is and fusion.is_free_to_redo(node):
                phase.epilogue.remove(node)
                del facts.anchor_of[node]
                phase = None

            if phase:
                if outside or node in results or phase.root.op == Op.DELTA_STATE:
                    self._store(node, phase)
            elif node in results or node.op == Op.CACHE_WRITE or fusion.is_worth_storing(facts, node, last_read[node]):
                phase = Phase(node, facts.level[node], anchored=False)
                self.phases.append(phase)
                self._store(node, phase)

            if phase and node.op != Op.CACHE_WRITE:
                computed_until = phase.level
            else:
                computed_until = max(last_read[node], facts.level[node])
            for each in node.inputs:
                readers[each].append(node)
                last_read[each] = max(last_read[each], computed_until)

    def _store(self, node: Node, phase: Phase) -> None:
        phase.stores.append(node)
        if node.op != Op.CACHE_WRITE:  # Its readers pick between the buffer and the new row themselves.
            self.storing[node] = phase

    def _list_waits(self, phase: Phase) -> None:
        is_read = partial(self.is_read, reader=phase)
        phase.nodes = list(ancestors([phase.root, *phase.epilogue], is_read))
        phase.waits = list(dict.fromkeys(self.storing[node] for node in filter(is_read, phase.nodes)))
