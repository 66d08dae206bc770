"""What our kernels have queued reaches MLX's CPU stream only once it is written."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
from oracle import exact, normal

import backend_cuda
from backend_cuda.compiler import collectives
from backend_cuda.runtime.tracing import is_computed


def test_a_step_s_result_may_go_straight_to_the_cpu(backend, uncompiled):
    matrix = normal((512, 512), mx.float32) / 23

    def step(x):
        for _ in range(40):
            x = mx.tanh(x @ matrix.T)
        return x

    compiled = backend_cuda.compile_step(step)
    compiled(normal((1, 512), mx.float32))  # The first result is evaluated, to be checked.
    for seed in range(4):
        x = normal((1, 512), mx.float32, seed)
        result = compiled(x)
        assert not is_computed(result)
        on_the_cpu = np.array(mx.negative(result, stream=mx.cpu))
        np.testing.assert_array_equal(on_the_cpu, -exact(compiled(x)))
    assert backend_cuda.stats()["step"]["replays"] == 9


def test_a_collective_is_given_a_lazy_operand(cpu, monkeypatch):
    monkeypatch.setattr(collectives, "in_use", False)
    seen = []

    def all_sum(x, group):
        seen.append(is_computed(x))
        return x * group.size()

    with collectives.in_order():
        total = collectives.call("all_sum", all_sum, mx.array([1, 2]), group=SimpleNamespace(size=lambda: 2))
    assert seen == [False] and total.tolist() == [2, 4]


def test_a_replayed_collective_still_queues_its_operand(cpu, monkeypatch):
    """The megakernel that makes it is left for the collective to queue."""
    monkeypatch.setattr(collectives, "in_use", False)
    operand, real = mx.arange(2) + 1, collectives.Exchange("all_sum", [], mx.array([2, 4]))
    with collectives.in_order(), collectives.replaying([real]):
        total = collectives.call("all_sum", None, operand, group=SimpleNamespace(size=lambda: 2))
        mx.synchronize()
        assert is_computed(operand) and total.tolist() == [2, 4]
