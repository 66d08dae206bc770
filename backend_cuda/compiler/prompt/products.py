"""Rules that join a prompt's products into launches of the GEMM."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import mlx.core as mx

from backend_cuda.compiler.ir.analysis import LAYOUT, ancestors
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.prompt import epilogue, sizes
from backend_cuda.compiler.prompt.fusions import ELEMENTWISE, Readers, fits_a_row_kernel, stored_matrix
from backend_cuda.compiler.prompt.row_kernel import Order
from backend_cuda.compiler.prompt.tiled import TiledLaunch
from backend_cuda.ops.formats import DENSE
from backend_cuda.ops.gemm import INTERLEAVED_BLOCK, MAX_MATRICES, Gemm
from backend_cuda.runtime.probe import Gpu


@dataclass
class Products:
    """One launch of the GEMM: products that share their activations, and for experts their routes."""

    gemm: Gemm
    members: list[Node]
    x: Node
    routes: Node | None
    combined: Node | None = None
    """The node that the epilogue makes of two members, which are then not stored."""
    extras: Sequence[Node] = ()
    """The weights that the epilogue reads."""
    orders: tuple[Order, ...] = ()
    """The forms in which it reads x, if the row kernel that computes x makes those."""
    is_sole_reader: bool = False
    """Whether x is read only in those forms, so that it need not be stored in its own order too."""
    is_tiled: bool = False
    """Whether it is a ``TiledLaunch`` instead, which has one member."""


def find_products(nodes: Sequence[Node], outputs: Container[Node], readers: Readers, gpu: Gpu) -> list[Products]:
    """Return the launches for all the products among ``nodes`` that the GEMM or a tiled kernel takes."""
    tiled = []
    siblings = defaultdict[Any, list[Products]](list)
    for node in nodes:
        single = _single_product(node)
        if single and single.gemm.supports(gpu):
            siblings[single.x, single.routes, replace(single.gemm, widths=())].append(single)
        elif single and node.op != Op.MATMUL and _is_tiled(single, gpu):
            tiled.append(replace(single, is_tiled=True))
    found = []
    for singles in siblings.values():
        pairs, singles = _gated_pairs(singles, readers)
        found += [*pairs, *_side_by_side(singles, readers)]
    _interleave(found, outputs, readers)
    _split_early(found, outputs, readers)
    return found + tiled


def _is_tiled(single: Products, gpu: Gpu) -> bool:
    _, *scales = packed_weights(single.members[0])
    is_typed = all(each.dtype == single.gemm.format.scale_dtype for each in scales)
    return is_typed and TiledLaunch(single.gemm).supports(gpu)


def packed_weights(product: Node) -> tuple[Node, ...]:
    if product.op == Op.MATMUL:
        return (stored_matrix(product),)
    return product.inputs[2 if product.op == Op.GATHER_QMM else 1 :]


def _single_product(node: Node) -> Products | None:
    if node.op not in (Op.QMM, Op.GATHER_QMM, Op.MATMUL) or sizes.token_axis_of(node) != 0:
        return None
    x, weights = node.inputs[0], packed_weights(node)
    if x.dtype != node.dtype or any(each.op != Op.WEIGHT for each in weights):
        return None
    gemm = Gemm(
        node.attrs.get("format", DENSE),
        node.dtype,
        x.shape[-1],
        (node.shape[-1],),
        per_token=sizes.rows_per_token(node),
    )
    if node.op == Op.MATMUL:
        gemm = replace(gemm, weight_dtype=weights[0].dtype)
    if node.op != Op.GATHER_QMM:
        return Products(gemm, [node], sizes.same_rows(x), None)
    if x.shape[1] != 1 or not node.attrs["transpose"]:
        return None
    x, repeats = _without_repeats(sizes.same_rows(x), gemm.k)
    gemm = replace(gemm, experts=weights[0].shape[0], x_repeats=repeats)
    return Products(gemm, [node], x, _without_sign_change(node.inputs[1]))


def _without_repeats(x: Node, k: int) -> tuple[Node, int]:
    """A token's activations are repeated for each of its experts. The GEMM reads them from one row."""
    if x.op == Op.BROADCAST and x.shape[-1] == k:
        source = x.inputs[0]
        if sizes.token_axis_of(source) is not None and prod(sizes.row_shape(source)) == source.shape[-1] == k:
            return sizes.same_rows(source), prod(sizes.row_shape(x)) // k
    return x, 1


def _without_sign_change(routes: Node) -> Node:
    routes = sizes.same_rows(routes)
    if routes.op == Op.CAST and routes.inputs[0].dtype == mx.int32:
        return sizes.same_rows(routes.inputs[0])
    return routes


def _gated_pairs(singles: list[Products], readers: Readers) -> tuple[list[Products], list[Products]]:
    """Two products that are only read through one elementwise function, as gate and up are, become one launch."""
    pairs, rest = [], []
    waiting = list(singles)
    while waiting:
        first = waiting.pop(0)
        for second in waiting:
            if pair := _gated_pair(first, second, readers):
                waiting.remove(second)
                pairs.append(pair)
                break
        else:
            rest.append(first)
    return pairs, rest


def _gated_pair(first: Products, second: Products, readers: Readers) -> Products | None:
    members = [*first.members, *second.members]
    combined = _meeting_point(members, readers) if first.gemm == second.gemm else None
    written = combined and epilogue.write(combined, members, first.routes)
    if not written:
        return None
    code, extras = written
    gemm = replace(first.gemm, widths=2 * first.gemm.widths, epilogue=code)
    return Products(gemm, members, first.x, first.routes, combined, extras)


def _meeting_point(members: Sequence[Node], readers: Readers) -> Node | None:
    """Return the first node of the members' type through which all their uses pass, by elementwise ops alone."""
    width, dtype = members[0].shape[-1], members[0].dtype
    reached, stack = dict.fromkeys(members), list(members)
    while stack:
        for reader in readers[stack.pop()]:
            keeps_columns = reader.op in ELEMENTWISE or (reader.op == Op.RESHAPE and reader.shape[-1] == width)
            if keeps_columns and reader not in reached:
                reached[reader] = None
                stack.append(reader)
            if len(reached) > epilogue.MAX_NODES:
                return None
    candidates = []
    for node in reached:
        before = {each for each in ancestors([node], lambda each: each not in reached) if each in reached} - {node}
        is_closed = all(reader in before or reader is node for each in before for reader in readers[each])
        if node.dtype == dtype and is_closed and before.issuperset(members) and all(map(readers.get, before)):
            candidates.append((len(before), node))
    return min(candidates, key=lambda each: each[0])[1] if candidates else None


def _side_by_side(singles: list[Products], readers: Readers) -> list[Products]:
    """Dense products that only row kernels read share a launch, and may leave those kernels partial sums to add."""
    alone, together = list[Products](), list[Products]()
    for single in singles:
        (together if _only_row_kernels_read(single.members[0], readers) else alone).append(single)
    together.sort(key=lambda single: -single.gemm.widths[0])  # The wide results then start on vector boundaries.
    step = 1 if singles and singles[0].routes else MAX_MATRICES
    for start in range(0, len(together), step):
        members = [single.members[0] for single in together[start : start + step]]
        gemm = replace(together[0].gemm, widths=tuple(node.shape[-1] for node in members), may_split=True)
        alone.append(replace(together[0], gemm=gemm, members=members))
    return alone


def _only_row_kernels_read(node: Node, readers: Readers) -> bool:
    """Any other reader gets a copy from a row kernel, which would cost a launch."""
    if not readers[node]:
        return False
    for reader in readers[node]:
        is_view = sizes.same_rows(reader) is not reader
        if is_view and not _only_row_kernels_read(reader, readers):
            return False
        if reader.op not in (Op.KV_APPEND, Op.ATTENTION) and not fits_a_row_kernel(reader):
            return False
    return True


def _interleave(found: Sequence[Products], outputs: Container[Node], readers: Readers) -> None:
    """Have x written in the order that decodes fastest, wherever that takes no further launch."""
    makers = {each.combined: each for each in found if each.combined}
    takers = defaultdict[Node, list[Products]](list)
    for each in found:
        if each.gemm.can_interleave:
            takers[each.x].append(each)
    for x, own in takers.items():
        if x.shape[-1] % INTERLEAVED_BLOCK or sizes.token_axis_of(x) == len(x.shape) - 1 or not fits_a_row_kernel(x):
            continue
        members = {member for each in own for member in each.members}
        is_sole_reader = _only_read_by(x, members, outputs, readers)
        if maker := makers.get(x):
            if not is_sole_reader:
                continue
            maker.gemm = replace(maker.gemm, interleaved_out=True)
        for each in own:
            each.gemm, each.is_sole_reader = replace(each.gemm, interleaved_x=True), is_sole_reader
            each.orders = (Order.INTERLEAVED,)


def _split_early(found: Sequence[Products], outputs: Container[Node], readers: Readers) -> None:
    """Have a float32 x split by the row kernel that computes it, which saves a launch and a pass."""
    combined = {each.combined for each in found}
    takers = defaultdict[Node, list[Products]](list)
    for each in found:
        if each.gemm.format == DENSE and each.gemm.x_parts > 1 and each.gemm.per_token == 1:
            takers[each.x].append(each)
    for x, own in takers.items():
        if x.shape[-1] == own[0].gemm.k and x not in combined and fits_a_row_kernel(x):
            is_sole_reader = _only_read_by(x, {member for each in own for member in each.members}, outputs, readers)
            for each in own:
                each.orders, each.is_sole_reader = (Order.PARTS, Order.SCALE), is_sole_reader


def _only_read_by(node: Node, members: Container[Node], outputs: Container[Node], readers: Readers) -> bool:
    others = [reader for reader in readers[node] if reader not in members]
    return node not in outputs and all(
        reader.op in LAYOUT and _only_read_by(reader, members, outputs, readers) for reader in others
    )
