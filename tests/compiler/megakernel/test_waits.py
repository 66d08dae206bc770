"""A missing wait is noticed, whether it is missing from the schedule, from the generated text or from the header."""

from dataclasses import replace

import mlx.core as mx
import pytest
from conftest import running_on
from megakernel_check import assert_matches
from oracle import normal

from backend_cuda.compiler.frontend.trace import trace
from backend_cuda.compiler.megakernel import dependencies, runner
from backend_cuda.compiler.megakernel.assembly import Assembly
from backend_cuda.compiler.megakernel.body import Argument, Kind, Wait
from backend_cuda.compiler.megakernel.dependencies import InvalidSchedule
from backend_cuda.compiler.megakernel.schedule import Schedule
from backend_cuda.runtime import jit
from backend_cuda.runtime.probe import Gpu

H100 = Gpu(90, 132, 227 * 1024)


def three_products():
    """Each is a phase, and the last two share their code."""
    x, w = normal((1, 64), mx.float32), normal((64, 64), mx.float32)
    return trace(lambda arrays, _: [arrays[0] @ w.T @ w.T @ w.T], [x]), [x]


@pytest.fixture
def emulated(monkeypatch):
    """On a GPU, a race may be won. No image or scratch buffer of another test may stand in for this one's."""
    monkeypatch.setattr(runner, "_kernels", {})
    monkeypatch.setattr(runner.workspace, "shared", runner.workspace.Workspace)
    with running_on("emulated"):
        yield


@pytest.fixture
def tasks(cpu):
    return Assembly(three_products()[0], H100).tasks


def test_each_phase_lists_what_it_reads(tasks):
    first, second, third = tasks
    assert [task.phase.waits for task in tasks] == [[], [first.phase], [second.phase]]
    assert second.code is third.code


def test_with_its_waits_the_kernel_is_right(emulated):
    assert_matches(*three_products())


@pytest.mark.parametrize("number", [1, 2])
def test_a_wait_deleted_from_the_schedule(cpu, monkeypatch, number):
    def forgetful(outputs):
        schedule = Schedule(outputs)
        schedule.phases[number].waits.clear()
        return schedule

    monkeypatch.setattr("backend_cuda.compiler.megakernel.assembly.Schedule", forgetful)
    with pytest.raises(InvalidSchedule, match=r"reads matmul\[1, 64\] before it has waited"):
        Assembly(three_products()[0], H100)


def test_a_wait_that_comes_after_the_read(tasks):
    events = tasks[1].code.events
    events.sort(key=lambda event: isinstance(event, Wait))
    with pytest.raises(InvalidSchedule, match="before it has waited"):
        dependencies.verify(tasks)


def test_shared_code_that_is_given_the_wrong_counter(tasks):
    first, _, third = tasks
    arguments = [Argument(x.kind, first.phase) if x.kind in (Kind.COUNTER, Kind.BLOCKS) else x for x in third.arguments]
    with pytest.raises(InvalidSchedule, match="before it has waited"):
        dependencies.verify([*tasks[:2], replace(third, arguments=arguments)])


def test_a_listed_wait_that_the_code_lacks(tasks):
    tasks[2].phase.waits.append(tasks[0].phase)
    with pytest.raises(InvalidSchedule, match="never waits"):
        dependencies.verify(tasks)


def test_a_wait_for_a_later_phase(tasks):
    with pytest.raises(InvalidSchedule, match="not launched before it"):
        dependencies.verify(tasks[::-1])


def test_a_wait_deleted_from_the_text(emulated, monkeypatch):
    monkeypatch.setattr(Wait, "__str__", lambda _: "__syncthreads();")
    with pytest.raises(AssertionError, match="Not equal"):
        assert_matches(*three_products())


@pytest.mark.parametrize(
    ("whole", "broken"),
    [("wait_until(", "void(0), ("), ("__syncthreads();\n  record(READY);", "")],
    ids=["the poll", "the barrier"],
)
def test_a_wait_deleted_from_the_header(emulated, monkeypatch, whole, broken):
    read, header = jit._read, "megakernel/phase.cuh"
    assert read(header).count(whole) == 1
    monkeypatch.setattr(jit, "_read", lambda name: read(name).replace(whole, broken) if name == header else read(name))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_matches(*three_products())
