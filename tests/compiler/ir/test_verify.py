"""Every op's spec accepts a good node, and names what is wrong with a bad one."""

from dataclasses import replace

import mlx.core as mx
import pytest

from backend_cuda.compiler.ir.graph import Node, Op
from backend_cuda.compiler.ir.verify import InvalidGraph, verify
from backend_cuda.compiler.megakernel import assembly
from backend_cuda.ops.formats import Format
from backend_cuda.runtime.probe import Gpu

F16, F32, U32 = mx.float16, mx.float32, mx.uint32
FOUR_BITS = Format("affine", 64, 4, F16)


def node(op, inputs, shape, dtype=F32, **attrs):
    return Node(op, tuple(inputs), shape, dtype, attrs)


def x(*shape, dtype=F32):
    return node(Op.INPUT, (), shape, dtype, slot=0)


def packed(*rows):
    parts = ((8, U32), (1, F16), (1, F16))
    return [node(Op.WEIGHT, (), (*rows, n), dtype, array=mx.zeros((*rows, n), dtype)) for n, dtype in parts]


def good_nodes():
    """Return one of each op, and the message if its result were to gain an axis, or ``None`` if it may."""
    count, routes, shape = node(Op.INTEGER, (), (), mx.int32, slot=0), x(2, dtype=U32), "must have the shape"
    keys, head = x(1, 2, 9, 4), x(1, 2, 4)
    state = node(Op.DELTA_STATE, [head, head, x(1, 2, 3), head, x(1, 2), x(1, 2, 3, 4)], (1, 2, 3, 4))
    call, flags = node(Op.CALL, [head], (3,), name="fft", function=list), dict.fromkeys(("causal", "sinks"), False)
    attention = [x(1, 4, 1, 4), keys, keys, count, x(1, 4, 1, 9, dtype=mx.bool_)]
    gather = [x(2, 1, 64), routes, *packed(3, 5)]
    gemv = [x(2, 2, 64, dtype=F16), *gather[1:]]
    return [
        (x(2), None),
        (count, shape),
        (packed(5)[0], shape),
        (node(Op.POOL, (), (2, 3, 4), address=0, store=None), "3 axes"),
        *((node(op, [routes, x(4)], (2,), U32), shape) for op in (Op.FETCH, Op.ASSIGN, Op.FILL)),
        (node(Op.SCALAR, (), (), value=1.0), shape),
        (node(Op.IOTA, (), (3,), mx.int32), shape),
        (node(Op.MAP, [x(2), x(2)], (2,), mx.bool_, name="less"), "of its own shape"),
        (node(Op.CAST, [x(2)], (2,), F16), shape),
        (node(Op.RESHAPE, [x(2, 3)], (6,)), "number of elements"),
        (node(Op.BROADCAST, [x(2, 1)], (4, 2, 3)), "stretches"),
        (node(Op.TRANSPOSE, [x(2, 3)], (3, 2), axes=(1, 0)), shape),
        (node(Op.SLICE, [x(5)], (3,), starts=(4,), steps=(-2,)), "for each axis"),
        (node(Op.CONCATENATE, [x(2, 3), x(1, 3)], (3, 3), axis=0), "other axes"),
        (node(Op.TAKE, [x(4, 3), routes], (2, 3), axis=0), shape),
        (node(Op.TAKE_ALONG, [x(4), routes], (2,), axis=0), shape),
        (node(Op.PUT_ALONG, [x(4), routes, x(2)], (4,), axis=0), shape),
        (node(Op.REDUCE, [x(2, 3)], (2, 1), kind="sum"), shape),
        (node(Op.ARGSORT, [x(3)], (3,), U32), shape),
        (node(Op.TOP_K, [x(2, 5), x(dtype=U32)], (2, 3), U32, largest=True), "at least as long"),
        (node(Op.STACK, [node(Op.WEIGHT, (), (3,), array=mx.zeros(3))] * 2, (2, 3)), shape),
        (node(Op.MATMUL, [x(2, 3), x(4, 3)], (2, 4)), shape),
        (node(Op.DEQUANTIZE, packed(5), (5, 64), format=FOUR_BITS), shape),
        (node(Op.QMM, [x(2, 64), *packed(5)], (2, 5), format=FOUR_BITS), shape),
        (node(Op.GATHER_QMM, gather, (2, 1, 5), format=FOUR_BITS, transpose=True), shape),
        (node(Op.GEMV, gemv, (2, 1, 5), format=FOUR_BITS, parts=2), shape),
        (node(Op.GROUPS, [routes], (2, 9), U32), "2 axes"),
        (node(Op.CACHE_WRITE, [keys, x(1, 2, 1, 4), count, count], keys.shape), shape),
        (node(Op.ATTENTION, attention, (1, 4, 1, 4), scale=0.5, masked=True, **flags), shape),
        (state, shape),
        (node(Op.DELTA_OUTPUT, [state], (1, 2, 3)), shape),
        (call, None),
        (node(Op.RESULT, [call], (2,), mx.complex64, index=1), None),
        (node(Op.KV_APPEND, [x(1, 2, 3, 4), count], keys.shape, slot=0), "other axes"),
        (node(Op.CAUSAL_MASK, [count], (3, 9), mx.bool_, window=None), "2 axes"),
        (node(Op.DELTA_SCAN, [keys, keys, keys, x(1, 2, 9), x(1, 2, 9), x(1, 9, 4, 4)], keys.shape), shape),
    ]


GOOD = {each.op: (each, message) for each, message in good_nodes()}


@pytest.mark.parametrize("op", Op, ids=str)
def test_each_op_has_a_spec(op):
    good, message = GOOD[op]
    verify([good])
    if message:
        with pytest.raises(InvalidGraph, match=message):
            verify([replace(good, shape=(*good.shape, 7))])
    for name in good.attrs:
        with pytest.raises(InvalidGraph, match=f"lacks the attribute '{name}'"):
            verify([replace(good, attrs={key: value for key, value in good.attrs.items() if key != name})])


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (Op.CAST, {"inputs": ()}, "wrong number of inputs"),
        (Op.CAST, {"attrs": {"axis": 0}}, "unknown attribute 'axis'"),
        (Op.CAST, {"shape": [2]}, "a tuple of sizes"),
        (Op.TAKE, {"attrs": {"axis": 0.0}}, "has a float as its 'axis'"),
        (Op.TAKE, {"attrs": {"axis": -1}}, "axis out of range"),
        (Op.TAKE, {"inputs": (x(4, 3), x(2))}, "integers as indices"),
        (Op.MAP, {"attrs": {"name": "tan"}}, "not one of MAPS"),
        (Op.MAP, {"attrs": {"name": "exp"}}, "wrong number of inputs"),
        (Op.MAP, {"inputs": (x(2), x(2, dtype=F16))}, "one dtype"),
        (Op.MAP, {"dtype": F32}, "must have the dtype mlx.core.bool"),
        (Op.SLICE, {"shape": (4,)}, "reaches outside"),
        (Op.TRANSPOSE, {"attrs": {"axes": (1, 1)}}, "each axis once"),
        (Op.QMM, {"inputs": (x(2, 32), *packed(5))}, "as wide as w"),
        (Op.QMM, {"inputs": (x(2, 64), *packed(5)[:2])}, "wrong operands for affine"),
        (Op.QMM, {"inputs": (x(2, 64), x(5, 8, dtype=U32), *packed(5)[1:])}, "not computed"),
        (Op.DEQUANTIZE, {"inputs": (*packed(5)[:2], packed(4)[2])}, "one scale for each group"),
        (Op.ATTENTION, {"inputs": GOOD[Op.ATTENTION][0].inputs[:4]}, "wrong number of inputs"),
        (Op.RESULT, {"inputs": (x(2),)}, "a node of several results"),
    ],
)
def test_a_broken_rule_is_named(op, changes, message):
    with pytest.raises(InvalidGraph, match=message):
        verify([replace(GOOD[op][0], **changes)])


def test_a_megakernel_checks_its_graph_before_and_after_the_passes(monkeypatch):
    good, gpu = node(Op.MAP, [x(2)], (2,), name="exp"), Gpu(90, 132, 227 * 1024)
    bad = node(Op.CAST, [replace(good, dtype=F16)], (2,))
    message = r"^an invalid graph, in which exp\(float32\[2\]\) -> float16\[2\] must have the dtype"
    monkeypatch.setattr(assembly, "prepare", lambda *_: [good])
    with pytest.raises(InvalidGraph, match=message):
        assembly.Assembly([bad], gpu)
    monkeypatch.setattr(assembly, "prepare", lambda *_: [bad])
    with pytest.raises(InvalidGraph, match=message):
        assembly.Assembly([good], gpu)
