"""A KV buffer's capacity is data, so one kernel serves a growing context."""

from unittest import mock

import mlx.core as mx
import pytest
import tiny_models
from megakernel_check import assert_matches

from backend_cuda.compiler import megakernel
from backend_cuda.compiler.ir.graph import Node, Op, walk
from backend_cuda.compiler.megakernel.assembly import Assembly
from backend_cuda.ops.formats import Format
from backend_cuda.runtime import device
from backend_cuda.runtime.probe import Gpu

pytestmark = pytest.mark.usefixtures("uncompiled")

NOMINAL = 1 << 20
H100 = Gpu(90, 132, 227 * 1024)


def step(model, lengths, tokens=1, kv_bits=None):
    with mx.stream(mx.cpu), mock.patch.object(device, "target", return_value=None):
        cache = tiny_models.prefilled(model, lengths)
        cache = [each.to_quantized(32, kv_bits) for each in cache] if kv_bits else cache
    batch = 1 if isinstance(lengths, int) else len(lengths)
    return tiny_models.traced_step(model, cache, tiny_models.tokens(batch, tokens))


def nominal(outputs):
    """Return the graph with other capacities. No other axis may have the size of one."""
    capacities = dict.fromkeys(node.shape[2] for node in outputs if node.op == Op.CACHE_WRITE)
    sizes, copies = {rows: NOMINAL + i for i, rows in enumerate(capacities)}, {}
    for node in walk(outputs):
        shape = tuple(sizes.get(size, size) for size in node.shape)
        copies[node] = Node(node.op, tuple(map(copies.get, node.inputs)), shape, node.dtype, node.attrs)
    return [copies[node] for node in outputs]


def test_one_kernel_serves_buffers_of_any_capacity(kernels, monkeypatch):
    """The window's buffer stays as it is while the other grows."""
    if kernels == "emulated-sm75":
        pytest.skip("nothing here differs on sm_75")
    monkeypatch.setattr("backend_cuda.kv.positions.SMALLEST_CAPACITY", 20)
    model = tiny_models.build("gemma3_text", sliding_window=11)
    steps = [step(model, lengths) for lengths in ([12, 13], [12, 25])]
    assert [sorted({x.shape[2] for x in arrays[:4]}) for _, arrays, _ in steps] == [[11, 20], [11, 40]]
    runner = megakernel.build(nominal(steps[0][0]), device.target())
    for each in steps:
        assert_matches(*each, tolerance=2e-4, runner=runner)


@pytest.mark.parametrize(
    ("name", "lengths", "tokens", "kv_bits"),
    [("llama", [3, 4, 5], 1, None), ("llama", 5, 3, 4), ("gpt_oss", 2, 3, None), ("qwen3_5", [2, 3], 1, None)],
)
def test_nothing_is_sized_by_the_capacity(cpu, name, lengths, tokens, kv_bits):
    model = tiny_models.build(name, mx.bfloat16, head_dim=64, sliding_window=11)
    outputs, *_ = step(model, lengths, tokens, kv_bits)
    real, large = Assembly(outputs, H100), Assembly(nominal(outputs), H100)
    assert not large.fixed_capacities
    assert large.table.blocks <= real.table.blocks and large.table.scratch_bytes <= real.table.scratch_bytes
    assert large.shared_bytes <= real.shared_bytes


def test_a_kernel_that_reads_every_row_refuses_another_capacity(kernels):
    if kernels == "emulated-sm75":
        pytest.skip("nothing here differs on sm_75")
    outputs, arrays, integers = step(tiny_models.build("gemma2", num_hidden_layers=1), 5)
    runner = megakernel.build(outputs, device.target())
    with pytest.raises(ValueError, match="reads all 1024 rows of a KV buffer, which has 512"):
        runner([x[:, :, :512] for x in arrays[:2]] + arrays[2:], integers)


def test_a_small_quantized_cache_is_not_taken_for_an_embedding(cpu):
    """After a call, the new rows are inputs, so the cache is dequantized at the first level."""
    count, bits = Node(Op.INTEGER, (), (), mx.int32, {"slot": 0}), {"format": Format("affine", 64, 4, mx.float16)}
    slots = iter(range(7))

    def given(rows, width, dtype):
        return Node(Op.INPUT, (), (1, 1, rows, width), dtype, {"slot": next(slots)})

    writes = [
        Node(Op.CACHE_WRITE, (given(20, *part), given(1, *part), count, count), (1, 1, 20, part[0]), part[1])
        for part in ((8, mx.uint32), (1, mx.float16), (1, mx.float16))
    ]
    keys, q = Node(Op.DEQUANTIZE, tuple(writes), (1, 1, 20, 64), mx.float16, bits), given(1, 64, mx.float16)
    options = {"scale": 1.0, "causal": False, "masked": False, "sinks": False}
    assembly = Assembly([*writes, Node(Op.ATTENTION, (q, keys, keys, count), q.shape, q.dtype, options)], H100)
    assert {task.phase.root.op for task in assembly.tasks} == {Op.CACHE_WRITE, Op.ATTENTION}
    assert not assembly.fixed_capacities
