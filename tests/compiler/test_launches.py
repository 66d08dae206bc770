"""Decode steps that are cut into several launches."""

import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny_models
from oracle import exact

import backend_cuda
from backend_cuda.compiler import collectives, launches
from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.ir.graph import Op, walk
from backend_cuda.compiler.megakernel.assembly import Assembly
from backend_cuda.compiler.megakernel.runner import Megakernel
from backend_cuda.runtime import device
from backend_cuda.runtime.probe import Gpu

pytestmark = pytest.mark.usefixtures("uncompiled")


class Cut(nn.Module):
    """A layer whose result goes through a call, as a tensor-parallel layer's goes through ``all_sum``."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def __call__(self, *args, **kwargs):
        return mx.arcsinh(self.layer(*args, **kwargs))


def cut_model(name, **overrides):
    model = tiny_models.build(name, **overrides)
    for module in model.modules():
        for projection in {"o_proj", "out_proj", "down_proj"} & set(module):
            module[projection] = Cut(module[projection])
    return model


def pieces_of(outputs):
    return [each for each in launches.partition(outputs) if isinstance(each, launches.Piece)]


def step_graph(model):
    return tiny_models.traced_step(model, tiny_models.prefilled(model), tiny_models.tokens(1, 1))[0]


@pytest.mark.parametrize(
    ("function", "pieces"),
    [
        (lambda x: [mx.arcsinh(x.reshape(2, 4)).T], 0),
        (lambda x: [mx.arcsinh(mx.erfinv(x + 1))], 1),
        (lambda x: [mx.arcsinh(x) + 1, x * 2], 1),
        (lambda x: [mx.arcsinh(x + 1) + mx.erfinv(x + 2) + mx.arccosh(x)], 2),
        (lambda x: [mx.arcsinh(mx.arcsinh(x + 1) + 1) + mx.erfinv(x + 2)], 3),
    ],
)
def test_there_are_as_few_megakernels_as_the_dependencies_allow(cpu, function, pieces):
    assert len(pieces_of(trace(lambda arrays, _: function(*arrays), [mx.zeros(8)]))) == pieces


def test_a_graph_with_no_call_is_not_cut(cpu):
    outputs = trace(lambda arrays, _: [arrays[0] + 1], [mx.zeros(8)])
    assert not isinstance(launches.build(outputs, None), launches.Launches)


def test_layers_that_are_alike_share_their_kernels(cpu):
    pieces = pieces_of(step_graph(cut_model("llama", num_hidden_layers=4)))
    sources = [Assembly(piece.graph, Gpu(90, 132, 227 * 1024)).source for piece in pieces]
    assert len(sources) == 9
    assert len(set(sources[1:-1])) == 2
    for piece in pieces[1:-1]:  # Only the residual and the call's operand leave a piece.
        assert [node.shape for node in piece.outputs if node.op != Op.CACHE_WRITE] == [(1, 1, 128)] * 2


def test_a_cache_that_two_launches_read_does_not_cross_the_cut(backend, twins):
    model = cut_model("gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=None)
    pieces = pieces_of(step_graph(model))
    writes = [node for piece in pieces for node in walk(piece.graph) if node.op == Op.CACHE_WRITE]
    assert len(writes) == 8
    assert all(node.op != Op.CACHE_WRITE for piece in pieces for node in piece.inputs)
    assert twins(model, tolerance=1e-3).decode(5) == 5


@pytest.mark.parametrize(
    ("name", "lengths"), [("gpt_oss", 5), ("qwen3_next", [5, 2, 3]), ("deepseek_v3", 5), ("mamba2", 5)]
)
def test_models_past_a_growth(backend, twins, name, lengths):
    pair = twins(cut_model(name), lengths, tolerance=1e-3)
    assert pair.decode(13) == 13
    assert pair.counted("launch: ArcSinh") >= 13 * tiny_models.LAYERS


@pytest.mark.parametrize("kernels", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_megakernels_take_turns_with_calls(kernels):
    weight = mx.arange(64.0).reshape(8, 8) / 64
    mx.eval(weight)

    def step(x):
        for _ in range(3):
            x = x + mx.arcsinh(mx.softmax(x @ weight))
        return x

    compiled, x = backend_cuda.compile_step(step), mx.ones((1, 8))
    for _ in range(3):
        expected, x = exact(step(x)), compiled(x)
        assert exact(x) == pytest.approx(expected, rel=1e-3)
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 3, "launch: ArcSinh": 9}


@pytest.mark.parametrize("kernels", ["emulated"], indirect=True)
def test_a_megakernel_is_queued_unless_the_next_depends_on_it(kernels, monkeypatch):
    def step(x):
        first = mx.arcsinh(x + 1)
        unread = mx.distributed.recv_like(first + 1, 0, group=SimpleNamespace(size=lambda: 2))
        return mx.arcsinh(unread + 1) + 1

    def recv_like(x, *_, **__):
        return mx.zeros(x.shape)

    monkeypatch.setattr(mx.distributed, "recv_like", partial(collectives.call, "recv_like", recv_like))
    monkeypatch.setattr(collectives, "in_use", False)
    runner = launches.build(trace(lambda arrays, _: [step(*arrays)], [mx.zeros(8)]), device.target())
    watching = mock.patch.object(Megakernel, "__call__", autospec=True, side_effect=Megakernel.__call__)
    with watching as launch, collectives.in_order():
        [result] = runner([mx.zeros(8)], [])
    assert [each.kwargs.get("queue", True) for each in launch.call_args_list] == [False, True, False, True]
    assert exact(result) == pytest.approx(math.asinh(1) + 1)


def test_a_checked_run_keeps_its_order_across_a_collective(main_kernels, monkeypatch):
    """As in a pipeline, nothing but the collective joins the two megakernels."""

    def step(x):
        return mx.distributed.all_sum(mx.softmax(x + 1), group=group) * x.shape[1] + 1

    group = mock.NonCallableMock(size=lambda: 2)
    monkeypatch.setattr(mx.distributed, "all_sum", partial(collectives.call, "all_sum", lambda x, group: x + x))
    monkeypatch.setattr(collectives, "in_use", False)
    compiled = backend_cuda.compile_step(step, ignore=["size"])
    for _ in range(2):
        assert exact(compiled(mx.ones((1, 8)))) == pytest.approx(3)
    assert backend_cuda.stats()["step"] == {"traces": 1, "replays": 2, "launch: all_sum": 2}


def test_a_call_along_a_cache_is_declined(cpu, twins, monkeypatch):
    attention = mx.fast.scaled_dot_product_attention
    pair = twins("llama")

    def bounded(q, k, v, **options):
        return attention(q, mx.arcsinh(k), v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", bounded)
    assert pair.decode(2) == 0
    assert pair.reasons() == ["declined: the primitive ArcSinh, along the length of a cache"]
