"""Turn a prompt's graph into launches.

Products, attention and the delta rule are launched in the graph's order. Each first asks for its operands, and one row
kernel computes those from whatever is stored already.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import LAYOUT, ancestors
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.prompt import eager, fusions, row_kernel, sizes, storing
from backend_cuda.compiler.prompt.batches import Wholes
from backend_cuda.compiler.prompt.eager import Eager
from backend_cuda.compiler.prompt.launches import INTEGERS, GemmLaunch, KernelOp, Launch, RoutingLaunch
from backend_cuda.compiler.prompt.products import Products, find_products, packed_weights
from backend_cuda.compiler.prompt.row_kernel import Operand, Order, RowKernel
from backend_cuda.compiler.prompt.thin import Thin, find_thin
from backend_cuda.compiler.prompt.tiled import TiledLaunch
from backend_cuda.ops.attention import RowAttention
from backend_cuda.ops.attention_launch import KEY_MASK
from backend_cuda.ops.gemm import Gemm
from backend_cuda.ops.product import HiLoSplit
from backend_cuda.ops.sum_tokens import SumTokens
from backend_cuda.runtime.probe import Gpu

_FRESH = (Op.QMM, Op.GATHER_QMM, Op.MATMUL, Op.ATTENTION, Op.DELTA_SCAN)
"""Run eagerly, these give a new buffer. Other ops may give a view at any offset."""

_generated = WeakValueDictionary[Hashable, RowKernel]()
"""By signature. Layers that are alike share their kernels, also if each is a program of its own."""


class _Stored(NamedTuple):
    """Where kernels find a node: with its token axis first, and perhaps beside others. See ``Operand``."""

    slot: int
    pitch: int
    column: int = 0
    is_aligned: bool = True
    split_by: Gemm | None = None
    lacks_sequences: bool = False
    """Whether it has only the tokens of one sequence in a batch. Kernels store such a node once for each."""

    def is_plain(self, node: Node) -> bool:
        is_whole = not self.split_by and not self.lacks_sequences
        return self.is_aligned and is_whole and self.pitch == prod(sizes.row_shape(node))


class Plan:
    """``appends`` has each KV cache's writes. The inputs before ``first_argument`` are recurrent states.

    A batch has ``wholes``: see ``batches``.
    """

    def __init__(
        self,
        appends: Sequence[Sequence[Node]],
        states: Sequence[Node],
        results: Sequence[Node],
        first_argument: int,
        wholes: Wholes,
        gpu: Gpu | None,
    ) -> None:
        self.launches: list[Launch] = []
        self.inputs: dict[int, int] = {}
        """The slot of each of the graph's inputs."""
        self.weights: dict[int, Node] = {}
        """By slot, the weights that eager launches read as they are."""
        self.kernel_weights: dict[int, Node] = {}
        """And those that must be laid out for kernels."""
        self.buffers: set[int] = set()
        """The slots of KV buffers."""
        self._gpu, self._first_argument, self._wholes = gpu, first_argument, wholes
        self._tokens_slot = sizes.BATCH_TOKENS if wholes else 0
        self._slots = count(INTEGERS + 1)
        self._stored: dict[Node, _Stored] = {}
        self._for_gemm: dict[tuple[Node, Order], int] = {}
        """The slots of copies that only the GEMM reads."""
        self._orders: dict[Node, tuple[Order, ...]] = {}
        """How to store the nodes that have such a copy."""
        self._arrays: dict[Node, int] = {}
        self._written: dict[Node, int] = {}
        """For each ``kv_append``, an output of the launch that makes it."""
        self._prepared: dict[Hashable, list[int]] = {}
        """Routing tables and hi/lo splits, which a layer's products share."""
        self._siblings = {node: own for own in appends for node in own}
        nodes = walk([*self._siblings, *states, *results])
        self._readers = fusions.readers_of(nodes)
        self._launch_all(nodes, states, results)
        for node in self._siblings:
            self._write(node)
        self.states = list(map(self._array, states))
        if not (appends or states):
            self._launch_together(results)
        self.results = list(map(self._array, results))
        attended = {slot for each in self.launches if not isinstance(each.op, Eager) for slot in each.inputs}
        self.writes = set(self._written.values()) - attended
        """Outputs that stand for a write into a KV buffer, and that must be queued though no kernel reads them."""

    def _launch_all(self, nodes: list[Node], states: Sequence[Node], results: Sequence[Node]) -> None:
        logits = {node: found for node in results if (found := fusions.find_logits(node, self._readers))}
        if not (self._siblings or states):  # Any block may end in a product, but only a head's widens its rows.
            logits = {node: found for node, found in logits.items() if node.shape[-1] > found.inputs[0].shape[-1]}
        in_logits = {node for found in logits.values() for node in found.nodes if node.op != Op.BROADCAST}
        nodes = [node for node in nodes if node not in in_logits]
        thin = find_thin(nodes, self._gpu) if self._gpu else []
        thin_of = {member: each for each in thin for member in each.members}
        others = [node for node in nodes if node not in thin_of]
        products = find_products(others, {*states, *results}, self._readers, self._gpu) if self._gpu else []
        for each in products:
            if each.orders:
                self._orders[each.x] = each.orders if each.is_sole_reader else (Order.PLAIN, *each.orders)
        products_of = {member: each for each in products for member in each.members}
        launched = [node for node in _fixed_first(nodes) if not self._is_on_demand(node)]
        due = _after_their_last_launch(states, nodes, launched)
        for node in launched:
            if node in products_of:
                self._launch_products(products_of[node])
            elif node in thin_of:
                self._launch_thin(thin_of[node])
            elif not self._is_launched(node):
                self._launch_node(node)
            self._launch_states(due[node])
        for node, found in logits.items():
            head = eager.Head(list(map(self._whole, found.inputs)), list(map(self._whole, found.nodes)))
            [self._arrays[node]] = self._add(head, list(map(self._array, found.inputs)), 1)

    def _launch_states(self, states: list[Node]) -> None:
        """A convolution's state is a few rows of a layer's input, which is kept until they are copied."""
        self._plain([node for node in states if self._comes_from_a_kernel(node)])
        for node in states:
            self._array(node)

    def _launch_together(self, results: Sequence[Node]) -> None:
        """With no caches, the results that have tokens are all queued at once, so they may as well share a kernel."""

        def is_view(node: Node) -> bool:
            return node.op in LAYOUT and node not in self._arrays and not self._comes_from_a_kernel(node)

        behind = filter(sizes.varying_axes, ancestors(results, lambda node: not is_view(node)))
        self._plain([node for node in behind if node not in self._arrays and self._comes_from_a_kernel(node)])

    def _is_on_demand(self, node: Node) -> bool:
        """Say whether the node is left to its readers, who compute it in a row kernel or take a view."""
        if node.op in (Op.INPUT, Op.WEIGHT, Op.KV_APPEND, Op.CAUSAL_MASK, *LAYOUT):
            return True
        return self._gpu is not None and fusions.fits_a_row_kernel(node)

    def _is_launched(self, node: Node) -> bool:
        return node in self._stored or node in self._arrays

    def _add(self, op: KernelOp | Eager, inputs: Sequence[int], outputs: int, **flags: bool) -> list[int]:
        slots = [next(self._slots) for _ in range(outputs)]
        if not isinstance(op, Eager):
            inputs = [INTEGERS, *inputs]
        self.launches.append(Launch(op, tuple(inputs), tuple(slots), **flags))
        return slots

    def _keep(self, node: Node, slot: int, order: Order = Order.PLAIN) -> None:
        if order != Order.PLAIN:
            self._for_gemm[node, order] = slot
        else:
            self._stored[node] = _Stored(slot, prod(sizes.row_shape(node)))

    # Tuned kernels

    def _launch_products(self, products: Products) -> None:
        made = products.combined or products.members[0]
        if made in self._stored or (made, Order.INTERLEAVED) in self._for_gemm:
            return
        if products.is_tiled:
            return self._launch_tiled(products)
        indices = [products.routes] if products.routes else []
        x_scales: list[int] = []
        if products.orders:
            routes = self._plain(indices)
            self._launch_rows([] if (products.x, products.orders[0]) in self._for_gemm else [products.x])
            x, *x_scales = (self._for_gemm[products.x, order] for order in products.orders)
        else:
            x, *routes = self._plain([products.x, *indices])
        weights = [node for member in products.members for node in packed_weights(member)]
        if products.gemm.x_parts > 1 and not x_scales:
            split = HiLoSplit.for_gemm(products.gemm, products.gemm.per_token)
            x, *x_scales = self._once((split, x), split, x, outputs=2)
        if products.gemm.scales_weights:
            weights = [node for matrix in weights for node in (matrix, self._row_scales(matrix))]
        tables = [self._once((each, products.gemm.experts), RoutingLaunch(products.gemm), each)[0] for each in routes]
        inputs = [x, *self._plain([*weights, *products.extras]), *x_scales, *tables]
        [slot] = self._add(GemmLaunch(products.gemm, len(weights)), inputs, 1)
        if products.combined:
            return self._keep(made, slot, Order.INTERLEAVED if products.gemm.interleaved_out else Order.PLAIN)
        column, pitch = 0, sum(products.gemm.widths)
        split_by = products.gemm if products.gemm.may_split else None
        for member in products.members:
            self._stored[member] = _Stored(slot, pitch, column, split_by=split_by)
            column += member.shape[-1]

    def _row_scales(self, matrix: Node) -> Node:
        assert self._gpu
        array = matrix.attrs["array"]
        _, scales = HiLoSplit(array.dtype, 1, array.shape[1])(array, array, len(array), self._gpu)
        mx.eval(scales)
        return Node(Op.WEIGHT, (), scales.shape, scales.dtype, {"array": scales})

    def _launch_tiled(self, products: Products) -> None:
        assert self._gpu
        op, [member] = TiledLaunch(products.gemm), products.members
        x, *routes = self._plain([products.x, products.routes] if products.routes else [products.x])
        row_scales: list[int] = []
        if split := op.split(self._gpu):
            x, *row_scales = self._once((split, x), split, x, outputs=2)
        codes, *scales = self._plain(packed_weights(member))
        tables = [self._once((each, op.gemm.experts, op.gemm.format), RoutingLaunch(op), each)[0] for each in routes]
        [slot] = self._add(op, [x, codes, scales[0], scales[-1], *row_scales, *tables], 1)
        self._keep(member, slot)

    def _once(self, key: Hashable, op: KernelOp, operand: int, outputs: int = 1) -> list[int]:
        if key not in self._prepared:
            self._prepared[key] = self._add(op, [operand], outputs)
        return self._prepared[key]

    def _launch_thin(self, thin: Thin) -> None:
        if thin.members[0] in self._stored:
            return
        [x] = [self._stored[thin.x].slot] if thin.is_chained else self._plain([thin.x])
        [slot] = self._add(thin.op, [x, *self._plain(thin.weights)], 1)
        *columns, pitch = thin.op.columns
        for member, column in zip(thin.members, columns, strict=True):
            self._stored[member] = _Stored(slot, pitch, column)

    def _launch_node(self, node: Node) -> None:
        gpu = self._gpu
        if gpu and node.op == Op.ATTENTION and (attention := fusions.find_attention(node, gpu)):
            q, k, v = node.inputs[:3]
            [queries] = self._plain([q], also=[*self._siblings[k], *self._siblings[v]])
            sinks = self._plain(node.inputs[-1:]) if attention.sinks else []
            after = dict.fromkeys((self._written[k], self._written[v]))
            inputs = [queries, self._input(k), self._input(v), *sinks, *after]
            [slot] = self._add(attention, inputs, 1, uses_kv=True, ends_layer=True)
            self._keep(node, slot)
        elif gpu and (rows := fusions.find_row_attention(node, self._tokens_slot, self._wholes, gpu)):
            self._launch_row_attention(node, rows)
        elif gpu and fusions.sums_tokens(node) and (node in self._wholes or not self._wholes):
            [slot] = self._add(SumTokens(node.dtype, node.shape, self._tokens_slot), self._plain(node.inputs), 1)
            self._keep(node, slot)
        elif gpu and node.op == Op.DELTA_SCAN and not self._wholes and (scan := fusions.find_delta_scan(node, gpu)):
            slots = self._add(scan, self._plain(node.inputs), 2, ends_layer=True)
            for result, index in self._results_of(node):
                self._keep(result, slots[index])
        else:
            self._launch_eagerly(node)

    def _launch_row_attention(self, node: Node, attention: RowAttention) -> None:
        """A mask of keys has a row for each token. Any other is an ordinary array."""
        q, k, v, _, *rest = fusions.attention_operands(node)
        masks, sinks = rest[: node.attrs["masked"]], rest[node.attrs["masked"] :]
        if attention.keys:  # With no token axis, they would be stored head by head.
            k, v = (self._view(each, (0, 2, 1, 3)) for each in (k, v))
        if attention.mask_shape == KEY_MASK:
            inputs = self._plain([q, k, v, *sinks, *masks])
        else:
            inputs = [*self._plain([q, k, v, *sinks]), *map(self._array, masks)]
        [slot] = self._add(attention, inputs, 1, ends_layer=True)
        self._keep(node, slot)

    def _results_of(self, node: Node) -> list[tuple[Node, int]]:
        others = [reader for reader in self._readers[node] if reader.op == Op.RESULT]
        return [(node, 0), *((reader, reader.attrs["index"]) for reader in others)]

    # Row kernels

    def _plain(self, nodes: Sequence[Node], also: Sequence[Node] = ()) -> list[int]:
        """Return slots that hold just these nodes, aligned. The KV writes in ``also`` share their kernel."""
        sources = list(map(sizes.same_rows, nodes))
        for i, source in enumerate(sources):
            stored = self._find(source)
            if stored and not stored.is_plain(source):
                sources[i] = self._view(source, range(len(source.shape)))  # Storing this makes a copy.
        missing = [node for node in dict.fromkeys(sources) if node not in self._stored]
        appends = [node for node in dict.fromkeys(also) if node not in self._written]
        fixed = [node for node in missing if not sizes.varying_axes(node)]
        self._launch_rows([node for node in fixed if node not in self._wholes])
        self._launch_rows([node for node in fixed if node in self._wholes])
        self._launch_rows([*filter(sizes.varying_axes, missing), *appends])
        return [self._stored[node].slot for node in sources]

    def _view(self, node: Node, axes: Sequence[int]) -> Node:
        """Return a new node that transposes this one."""

        def transposed(x: Node) -> Node:
            return Node(Op.TRANSPOSE, (x,), tuple(x.shape[axis] for axis in axes), x.dtype, {"axes": tuple(axes)})

        view = transposed(node)
        if node in self._wholes:
            self._wholes[view] = transposed(self._wholes[node])
        return view

    def _find(self, node: Node) -> _Stored | None:
        """Return where a row kernel loads the node from, or ``None`` if it computes it."""
        if node in self._stored or fusions.fits_a_row_kernel(node):
            return self._stored.get(node)
        axis, pitch = sizes.token_axis_of(node), prod(sizes.row_shape(node))
        if node.op == Op.WEIGHT:
            self.kernel_weights[slot := next(self._slots)] = node
            self._stored[node] = _Stored(slot, pitch)
            return self._stored[node]
        slot = self._array(node)
        if axis is None and sizes.varying_axes(node):
            raise storing.unstorable(node)
        if (to_rows := eager.ToRows(node, self._whole(node))).moves:
            [slot] = self._add(to_rows, [slot], 1)
        is_shared = axis is not None and bool(self._wholes) and node not in self._wholes
        is_state = node.op == Op.INPUT and node.attrs["slot"] < self._first_argument
        self._stored[node] = _Stored(slot, pitch, is_aligned=is_state or node.op in _FRESH, lacks_sequences=is_shared)
        return self._stored[node]

    def _launch_rows(self, targets: list[Node]) -> None:
        if not targets:
            return
        assert self._gpu
        roots = [each for node in targets for each in (node.inputs if node.op == Op.KV_APPEND else [node])]
        nodes = list(ancestors(roots, lambda node: self._find(node) is not None))
        if tables := [node for node in storing.tables(nodes, self._stored) if node not in roots]:
            self._launch_rows(tables)
            return self._launch_rows(targets)
        computed = [node for node in nodes if node not in self._stored]
        kept = storing.needed_later(computed, targets, self._readers) if sizes.varying_axes(roots[0]) else []
        targets = [*kept, *targets]
        slots: dict[int, int] = {}
        operands = {}
        for node in nodes:
            if stored := self._stored.get(node):
                place = stored.pitch, stored.column, stored.is_aligned, stored.split_by
                operands[node] = Operand(slots.setdefault(stored.slot, len(slots)), *place, node in self._wholes)
        orders = {node: self._orders.get(node, (Order.PLAIN,)) for node in targets if node.op != Op.KV_APPEND}
        appends = [node for node in targets if node.op == Op.KV_APPEND]
        is_batch = bool(self._wholes) and (bool(sizes.varying_axes(roots[0])) or roots[0] in self._wholes)
        signature = _signature(nodes, targets, operands), is_batch, self._tokens_slot, self._gpu, *orders.values()
        if (kernel := _generated.get(signature)) is None:
            shared = [*storing.worth_sharing(computed), *(node for node, own in orders.items() if Order.PARTS in own)]
            source = row_kernel.Source(orders, appends, operands, shared, self._tokens_slot, is_batch)
            kernel = _generated[signature] = row_kernel.generate(source, self._gpu)
        outputs = self._add(kernel, [*slots, *map(self._input, appends)], len(kernel.outputs), uses_kv=bool(appends))
        remaining = iter(outputs)
        for node, own in orders.items():
            for order in own:
                self._keep(node, next(remaining), order)
        self._written |= dict.fromkeys(appends, outputs[-1])

    def _write(self, append: Node) -> None:
        """Launch a KV cache's writes, if nothing has yet."""
        if append in self._written:
            return
        if self._gpu:
            return self._launch_rows(list(self._siblings[append]))
        inputs = [self._input(append), *map(self._array, append.inputs)]
        [self._written[append]] = self._add(eager.WriteOnHost(), inputs, 1, uses_kv=True)

    # Eager launches

    def _whole(self, node: Node) -> Node:
        return self._wholes.get(node, node)

    def _input(self, node: Node) -> int:
        number = node.attrs["slot"]
        if number not in self.inputs:
            self.inputs[number] = next(self._slots)
        if node.op == Op.KV_APPEND:
            self.buffers.add(self.inputs[number])
        return self.inputs[number]

    def _array(self, node: Node) -> int:
        """Return the slot of the node as an ordinary array of its real shape."""
        if node in self._arrays:
            return self._arrays[node]
        if node.op == Op.INPUT:
            slot = self._input(node)
        elif node.op == Op.WEIGHT:
            self.weights[slot := next(self._slots)] = node
        elif node.op == Op.KV_APPEND:
            self._write(node)
            inputs = [self._input(node), self._written[node]]
            [slot] = self._add(eager.RowsInUse(node.shape[2]), inputs, 1, uses_kv=True)
        elif self._comes_from_a_kernel(node):
            [slot] = self._plain([node])
            if sizes.varying_axes(node) or node in self._wholes:
                [slot] = self._add(eager.FromRows(node, self._whole(node)), [slot], 1)
        else:
            self._launch_eagerly(node)
            return self._arrays[node]
        self._arrays[node] = slot
        return slot

    def _comes_from_a_kernel(self, node: Node) -> bool:
        """A layout op is a free view, unless it is all that remains of a far larger array."""
        if node in self._stored:
            return True
        if not self._gpu or not node.inputs or not fusions.fits_a_row_kernel(node):
            return False
        if node.op in LAYOUT:
            return not sizes.varying_axes(node) and any(map(sizes.varying_axes, node.inputs))
        return sizes.token_axis_of(node) is not None or not sizes.varying_axes(node)

    def _launch_eagerly(self, node: Node) -> None:
        operands = fusions.attention_operands(node) if node.op == Op.ATTENTION else node.inputs
        inputs = list(map(self._array, operands))
        results = self._results_of(node)
        uses_kv = any(sizes.is_as_long_as_a_cache(each) for each in node.inputs)
        attends = uses_kv and not sizes.is_as_long_as_a_cache(node)
        ends_layer = attends or node.op in (Op.DELTA_SCAN, Op.CALL)
        count = 1 + max(index for _, index in results)
        slots = self._add(eager.Evaluate(self._whole(node)), inputs, count, uses_kv=uses_kv, ends_layer=ends_layer)
        self._arrays |= {result: slots[index] for result, index in results}


def _fixed_first(nodes: Sequence[Node]) -> list[Node]:
    """Put first what does not depend on the tokens. Its products are eager launches, which would part the kernels."""
    varying: set[Node] = set()
    for node in nodes:
        if sizes.varying_axes(node) or not varying.isdisjoint(node.inputs):
            varying.add(node)
    return sorted(nodes, key=varying.__contains__)


def _after_their_last_launch(
    outputs: Sequence[Node], nodes: Sequence[Node], launched: Sequence[Node]
) -> defaultdict[Node, list[Node]]:
    """Return the outputs by the last of the ``launched`` nodes that each depends on."""
    order = {node: i for i, node in enumerate(launched)}
    last: dict[Node, int] = {}
    for node in nodes:
        last[node] = order.get(node, max((last.get(each, -1) for each in node.inputs), default=-1))
    due = defaultdict(list)
    for node in outputs:
        if last[node] >= 0:
            due[launched[last[node]]].append(node)
    return due


def _signature(nodes: Sequence[Node], targets: Sequence[Node], operands: dict[Node, Operand]) -> tuple[Any, ...]:
    """Return all that a row kernel's code depends on, so that layers which are alike share it."""
    numbers = {node: i for i, node in enumerate(nodes)}

    def describe(node: Node) -> tuple[Any, ...]:
        if node in operands:
            return node.shape, node.dtype, operands[node]
        attrs = None if node.op == Op.KV_APPEND else repr(node.attrs)
        return node.shape, node.dtype, node.op, attrs, *(numbers[each] for each in node.inputs)

    return *map(describe, nodes), *(numbers[node] if node in numbers else describe(node) for node in targets)
