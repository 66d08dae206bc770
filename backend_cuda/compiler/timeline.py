"""Record when each part of a decode step runs."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

if TYPE_CHECKING:
    from backend_cuda.compiler.megakernel.tasks import Task


class TimedMegakernel(NamedTuple):
    """The arrays have one time for each task, in microseconds of the GPU's clock from the launch's start."""

    tasks: Sequence["Task"]
    started: np.ndarray
    """When its first block had loaded its arguments."""
    ready: np.ndarray
    """When that block passed its last wait."""
    finished: np.ndarray
    """When its last block ended."""

    @property
    def microseconds(self) -> float:
        return float(self.finished.max())

    def dependencies(self) -> list[list[int]]:
        """Return the numbers of the tasks that each waits for."""
        numbers = {task.phase: i for i, task in enumerate(self.tasks)}
        return [[numbers[phase] for phase in task.phase.waits] for task in self.tasks]


class TimedCall(NamedTuple):
    """Timed by the host, so it includes the launch and the wait for its end."""

    name: str
    microseconds: float


TimedLaunch = TimedMegakernel | TimedCall


class _Recorder(threading.local):
    launches: list[TimedLaunch] | None = None


_recorder = _Recorder()


@contextmanager
def recording() -> Iterator[list[TimedLaunch]]:
    """Time this thread's launches. Each is waited for, and each megakernel is compiled a second time, with clocks."""
    _recorder.launches = []
    try:
        yield _recorder.launches
    finally:
        _recorder.launches = None


def is_recording() -> bool:
    return _recorder.launches is not None


def add_megakernel(tasks: Sequence["Task"], nanoseconds: np.ndarray) -> None:
    """Take a row of the three times for each task. One that waits for nothing has zero as its second."""
    assert _recorder.launches is not None
    starts = nanoseconds[:, :1]
    started, ready, finished = (np.maximum(nanoseconds, starts) - starts.min()).T / 1000
    _recorder.launches.append(TimedMegakernel(tasks, started, ready, finished))


def call(
    name: str, function: Callable[[list[mx.array]], Sequence[mx.array]], inputs: list[mx.array]
) -> Sequence[mx.array]:
    """Return ``function(inputs)``, timed if this thread is recording."""
    if _recorder.launches is None:
        return function(inputs)
    mx.eval(inputs)
    start = perf_counter()
    results = function(inputs)
    mx.eval(results)
    _recorder.launches.append(TimedCall(name, (perf_counter() - start) * 1e6))
    return results
