"""The graph of a decode step or a prompt: what the tracer makes, and what the reference and the planners take.

Shapes are static, every node has one result, axes are never negative, and nothing broadcasts or promotes implicitly.

====================  =========================  ==================================================================
op                    inputs                     attrs and meaning
====================  =========================  ==================================================================
``input``                                        ``slot``: an array passed at each step
``integer``                                      ``slot``: an int32 of shape ``()`` that the host knows at each step
``weight``                                       ``array``: an evaluated array, the same at each step
``stack``             weights                    those along a new first axis. Products read each where it lies
``pool``                                         ``address``, ``store``: one part of the GPU's pool of streamed experts
``fetch``             experts [i], layer, ...    their slots in the pool, filled once the other inputs are computed
``scalar``                                       ``value``, of shape ``()``
``iota``                                         0, 1, 2, ... as int32, of shape ``(n,)``
``map``               any, of the node's shape   ``name``: one of ``MAPS``
``cast``              x                          a conversion of values
``reshape``           x
``broadcast``         x                          NumPy's rule
``transpose``         x                          ``axes``
``slice``             x                          ``starts``, ``steps``: one of each per axis
``concatenate``       any                        ``axis``
``take``              x, indices                 ``axis``; as ``mx.take``. Negative indices wrap, others are clamped
``take_along``        x, indices                 ``axis``; likewise. Their other axes are equal
``put_along``         x, indices, values         ``axis``; the last of equal indices wins. Their other axes are equal
``reduce``            x                          ``kind`` (sum, prod, max, min) of the last axis, kept as 1
``argsort``           x                          along the last axis: ascending, stable, NaN last; uint32
``top_k``             x, length ()               ``largest``: the places of the largest or the smallest among
                                                 a row's first ``length``. Ties go as in ``argsort``; uint32
``matmul``            x [..., m, k], w           w is [..., n, k], with x's batch shape and dtype; float32 sums
``dequantize``        w, scales[, biases]        ``format``
``qmm``               x [r, k], w, scales[, b]   ``format``; w is a 2-D ``weight``; gives ``x @ w.T``, [r, n]
``gather_qmm``        x [i, m, k], rhs [i],      ``format``, ``transpose``; w is a 3-D ``weight``; item j is x[j] times
                      w, scales[, biases]        matrix rhs[j], which is clamped; gives [i, m, n]
``cache_write``       buffer [B, H, C, D],       the buffer with rows from ``position`` replaced. It is an ``input``
                      rows [B, H, L, D],         that the step writes into and returns. Only ``sequences`` of the B
                      position (), sequences ()  exist, and the others repeat the last
``attention``         q [B, H, L, D], k, v,      ``scale``, ``causal``, ``masked``, ``sinks``. Only ``length`` keys
                      length ()[, mask][, sinks] are read. mask: bool or additive, [B, H, L, C]; sinks: [H]
``delta_state``       q, k, v, g, beta, state    ``ops.gated_delta``'s new state for one token, with no token axis, all
                                                 heads repeated. q, k, g: [B, H, Dk]; v: [B, H, Dv]; beta: [B, H]
``delta_output``      a ``delta_state``          that token's output, [B, H, Dv]
``call``              any                        ``name``, ``function``: what cannot be lowered. It takes and returns a
                                                 list of arrays. The node stands for the first of those
``result``            a node of several results  ``index``: which one, from 1
``kv_append``         rows [1, H, L, D],         ``slot``: the rows in use of the buffer that is passed there, once
                      position ()                ``rows`` are written into it at ``position``
``causal_mask``       position ()                ``window``, or ``None``: which keys each new token sees, [L, C]
``delta_scan``        q, k, v, g, beta, state    ``ops.gated_delta``'s output. Its second result is the new state
====================  =========================  ==================================================================

The quantized ops and the delta rule take operands of any float dtype. Softmax, norms, RoPE and convolutions are
spelled with the ops above, in float32.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import mlx.core as mx


class Op(str, Enum):
    INPUT = "input"
    INTEGER = "integer"
    WEIGHT = "weight"
    STACK = "stack"
    POOL = "pool"
    FETCH = "fetch"
    SCALAR = "scalar"
    IOTA = "iota"
    MAP = "map"
    CAST = "cast"
    RESHAPE = "reshape"
    BROADCAST = "broadcast"
    TRANSPOSE = "transpose"
    SLICE = "slice"
    CONCATENATE = "concatenate"
    TAKE = "take"
    TAKE_ALONG = "take_along"
    PUT_ALONG = "put_along"
    REDUCE = "reduce"
    ARGSORT = "argsort"
    TOP_K = "top_k"
    MATMUL = "matmul"
    DEQUANTIZE = "dequantize"
    QMM = "qmm"
    GATHER_QMM = "gather_qmm"
    CACHE_WRITE = "cache_write"
    ATTENTION = "attention"
    DELTA_STATE = "delta_state"
    DELTA_OUTPUT = "delta_output"
    CALL = "call"
    RESULT = "result"
    # Only in prompts.
    KV_APPEND = "kv_append"
    CAUSAL_MASK = "causal_mask"
    DELTA_SCAN = "delta_scan"
    # Only after the passes.
    GEMV = "gemv"
    GROUPS = "groups"
    ASSIGN = "assign"
    FILL = "fill"

    def __str__(self) -> str:
        return str(self.value)


MAPS = frozenset(
    """
    abs add arctan arctan2 bitwise_and bitwise_or bitwise_xor ceil cos divide equal erf exp expm1 floor floor_divide
    greater greater_equal left_shift less less_equal log log1p log2 logaddexp logical_and logical_not logical_or
    maximum minimum multiply negative not_equal power remainder right_shift round rsqrt sigmoid sign sin sqrt square
    subtract tanh truncate_divide where
    """.split()  # noqa: SIM905
)
"""Elementwise ops, each meaning the ``mlx.core`` function of that name.

Two divide integers, on which MLX's versions disagree: ``floor_divide`` rounds down, and ``truncate_divide`` to zero.
"""

MAX_TOKENS = 16
"""The most that a step may take of one sequence."""


class Unsupported(Exception):
    """The step cannot be compiled, so it runs op by op. The message says why."""


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: mx.Dtype
    attrs: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self.attrs.get('name', self.op)}{list(self.shape)}"


Runner = Callable[[Sequence[mx.array], Sequence[int]], list[mx.array]]
"""Takes the arrays and the integers by slot, and returns the graph's outputs."""


def walk(outputs: Iterable[Node]) -> list[Node]:
    """Return every node behind ``outputs``, inputs first."""
    done: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((each, False) for each in reversed(node.inputs))
    return list(done)
