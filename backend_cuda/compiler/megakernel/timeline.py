"""Record when each phase of a step runs, by the GPU's clock."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from backend_cuda.compiler.megakernel.tasks import Task


class TimedLaunch(NamedTuple):
    """The arrays have one time for each task, in microseconds from the launch's start."""

    tasks: Sequence[Task]
    started: np.ndarray
    """When its first block had loaded its arguments."""
    ready: np.ndarray
    """When that block passed its last wait."""
    finished: np.ndarray
    """When its last block ended."""


class _Recorder(threading.local):
    launches: list[TimedLaunch] | None = None

    def add_megakernel(self, tasks: Sequence[Task], nanoseconds: np.ndarray) -> None:
        """Take a row of the three times for each task. One that waits for nothing has zero as its second."""
        assert self.launches is not None
        origin = nanoseconds[:, 0].min()
        started, ready, finished = (np.maximum(nanoseconds, nanoseconds[:, :1]) - origin).T / 1000
        self.launches.append(TimedLaunch(tasks, started, ready, finished))


recorder = _Recorder()


@contextmanager
def recording() -> Iterator[list[TimedLaunch]]:
    """Time the megakernels that this thread launches. Each is compiled a second time for it, and is waited for."""
    recorder.launches = []
    try:
        yield recorder.launches
    finally:
        recorder.launches = None
