"""Copy a graph, replacing each node that a rule matches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from backend_cuda.compiler.ir.builder import Builder, Shape
from backend_cuda.compiler.ir.graph import Node, Op, walk


class Rule(NamedTuple):
    """``apply`` takes a node of this ``op``, whose inputs are rewritten. It returns what replaces it, or ``None``."""

    op: Op
    apply: Callable[[Builder, Node], Node | None]


def rewrite(outputs: Sequence[Node], rules: Sequence[Rule]) -> list[Node]:
    """Return the new outputs. The first rule that matches a node wins, and what it builds is rewritten in turn."""
    b, copies = _Rewriter(rules), dict[Node, Node]()
    for node in walk(outputs):
        if node.op == Op.WEIGHT:  # The builder cannot compare arrays.
            copies[node] = node
        else:
            inputs = [copies[each] for each in node.inputs]
            copies[node] = b.node(node.op, inputs, node.shape, node.dtype, **node.attrs)
    return [copies[node] for node in outputs]


class _Rewriter(Builder):
    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__()
        self._rules = defaultdict[Op, list[Rule]](list)
        for rule in rules:
            self._rules[rule.op].append(rule)
        self._replacements: dict[Node, Node] = {}

    def node(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: mx.Dtype, **attrs: Any) -> Node:
        node = super().node(op, inputs, shape, dtype, **attrs)
        if node not in self._replacements:
            self._replacements[node] = node  # A rule that builds the same node again then gets it as it is.
            for rule in self._rules[op]:
                replacement = rule.apply(self, node)
                if replacement is not None and replacement is not node:
                    self._replacements[node] = replacement
                    break
        return self._replacements[node]
