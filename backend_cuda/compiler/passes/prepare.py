"""The rules that rewrite a decode step's graph into the ops that phases are made of."""

from collections.abc import Sequence
from functools import partial

from backend_cuda.compiler.ir.builder import Builder
from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.passes import layout, products
from backend_cuda.compiler.passes.rewrite import Rule, rewrite
from backend_cuda.runtime.probe import Gpu


def rules(gpu: Gpu) -> list[Rule]:
    return [
        Rule(Op.RESHAPE, layout.merge_reshapes),
        Rule(Op.TAKE, layout.constant_take_to_slice),
        Rule(Op.SLICE, layout.row_of_input_to_offset),
        Rule(Op.SLICE, layout.end_of_sort_to_top_k),
        Rule(Op.SLICE, layout.slice_through_concatenate),
        Rule(Op.QMM, partial(products.qmm_to_gemv, gpu=gpu)),
        Rule(Op.GATHER_QMM, products.untransposed_qmm_to_matmul),
        Rule(Op.GATHER_QMM, partial(products.gather_qmm_to_gemv, gpu=gpu)),
        Rule(Op.MATMUL, products.copy_transposed_weight),
        Rule(Op.MATMUL, partial(products.dense_matmul_to_gemv, gpu=gpu)),
        Rule(Op.MATMUL, partial(products.dense_experts_to_gemv, gpu=gpu)),
        Rule(Op.MATMUL, partial(products.cached_keys_to_gemv, gpu=gpu)),
        Rule(Op.FETCH, fetch_to_assign_and_fill),
    ]


def prepare(outputs: Sequence[Node], gpu: Gpu) -> list[Node]:
    return rewrite(outputs, rules(gpu))


def fetch_to_assign_and_fill(b: Builder, node: Node) -> Node:
    """One warp finds each streamed expert a slot, and then many blocks copy in those that are missing."""
    layer = node.inputs[1]
    tickets = b.node(Op.ASSIGN, node.inputs, node.shape, node.dtype)
    return b.node(Op.FILL, (tickets, layer), node.shape, node.dtype)
