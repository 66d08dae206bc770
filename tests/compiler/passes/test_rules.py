"""Rewrite rules keep a graph's values, and fusion rules give the phases that they say."""

import mlx.core as mx
import numpy as np
import pytest
from oracle import exact, normal, weights

from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir import reference
from backend_cuda.compiler.ir.graph import Op, walk
from backend_cuda.compiler.ir.verify import verify
from backend_cuda.compiler.megakernel.schedule import Schedule
from backend_cuda.compiler.passes.prepare import prepare
from backend_cuda.compiler.passes.rewrite import Rule, rewrite
from backend_cuda.compiler.passes.stacking import stacked_parts
from backend_cuda.runtime.probe import Gpu

pytestmark = pytest.mark.usefixtures("cpu")

H100 = Gpu(90, 132, 227 * 1024)


def traced(function, *shape, dtype=mx.float32):
    x = normal(shape, dtype)
    return trace(lambda arrays, _: [function(arrays[0])], [x]), [x]


def ops(outputs):
    return [node.attrs.get("name", str(node.op)) for node in walk(outputs)]


def linear(rows, columns):
    w = weights((rows, columns), "4bit-g64", mx.bfloat16)
    return lambda x: mx.quantized_matmul(x, *w.packed, **w.keywords)


def test_the_first_rule_wins_and_its_result_is_rewritten():
    def renaming(old, new):
        return Rule(Op.MAP, lambda b, node: b.map(new, *node.inputs) if node.attrs["name"] == old else None)

    outputs, _ = traced(lambda x: mx.sin(mx.tanh(x)), 4)
    rules = [renaming("exp", "exp"), renaming("cos", "exp"), renaming("sin", "cos"), renaming("sin", "abs")]
    assert ops(rewrite(outputs, rules)) == ["input", "tanh", "exp"]
    assert ops(outputs) == ["input", "tanh", "sin"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: mx.take(mx.exp(x), mx.array(-2), axis=0), ["input", "exp", "slice", "reshape"]),
        (lambda x: mx.concatenate([mx.exp(x), mx.sin(x)], 1)[:, 103:110], ["input", "sin", "slice"]),
        (lambda x: mx.concatenate([mx.exp(x), mx.sin(x)], 1)[:, 100:], ["input", "sin"]),
        (lambda x: mx.concatenate([x, mx.sin(x)], 1)[:, 99:110], ["input", "sin", "concatenate", "slice"]),
    ],
)
def test_slices(function, expected):
    outputs, arrays = traced(function, 3, 100)
    verify(rewritten := prepare(outputs, H100))
    assert ops(rewritten) == expected
    np.testing.assert_array_equal(exact(reference.build(rewritten)(arrays, [])[0]), exact(function(*arrays)))


def test_a_row_of_an_input_is_an_offset():
    [exp] = prepare(traced(lambda x: mx.exp(x[2:]), 3, 100)[0], H100)
    assert exp.inputs[0].attrs == {"slot": 0, "offset": 800}


@pytest.mark.parametrize(("part", "end"), [(slice(1, 5), 5), (slice(-8, None), -8), (slice(40, 44), None)])
def test_a_sort_stops_at_the_end_that_is_read(part, end):
    [cut] = prepare(traced(lambda x: mx.argsort(x)[:, part], 3, 100)[0], H100)
    assert cut.inputs[0].attrs.get("end") == end


def test_rows_of_one_array_stay_together_in_a_stack():
    [stack], _ = traced(lambda x: mx.concatenate([mx.exp(x[:1]), x[1:2], x[2:], x[:1]]), 3, 8)
    assert [part.shape[0] for part in stacked_parts(stack)] == [1, 2, 1]


def test_a_gated_mlp_has_two_levels_and_its_activation_in_an_epilogue():
    gate, down = linear(128, 64), linear(64, 128)
    outputs, _ = traced(lambda x: x + down(mx.sigmoid(gate(mx.fast.rms_norm(x, None, 1e-5)))), 1, 64, dtype=mx.bfloat16)
    phases = Schedule(prepare(outputs, H100)).phases
    assert [(phase.level, str(phase)) for phase in phases] == [
        (0, "gemv[1, 1, 128] sigmoid"),
        (1, "gemv[1, 1, 64] add"),
    ]


def test_the_scheduler_stages_large_activations_without_changing_the_graph():
    project = linear(16, 1024)
    outputs = prepare(traced(lambda x: project(mx.exp(x)), 32, 1024, dtype=mx.bfloat16)[0], H100)
    before = [(node, node.inputs, dict(node.attrs)) for node in walk(outputs)]
    copy, gemv = Schedule(outputs).phases
    assert gemv.root.inputs[0] is copy.root and gemv.waits == [copy]
    assert [(node, node.inputs, node.attrs) for node in walk(outputs)] == before
