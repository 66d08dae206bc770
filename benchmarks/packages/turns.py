"""Run workers side by side within a budget, and stop all the others while one is timed."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
from cases import CASES

_LONGEST_TURN = 30
"""The seconds after which a timed worker is given up."""


class Worker:
    def __init__(self, case: str, side: str, tiny: bool, profile: bool) -> None:
        self.case, self.side, self.gigabytes = case, side, CASES[case].gigabytes
        self._task = (case, side, tiny, profile)
        self._tiny = tiny

    def start(self) -> None:
        """Stock keeps MLX's defaults, except that it may not raise when lengths vary."""
        variables = {name: value for name, value in os.environ.items() if name != "EDGE0_BACKEND"}
        variables |= {"MLX_ENABLE_CACHE_THRASHING_CHECK": "0", "TRANSFORMERS_VERBOSITY": "error"}
        if self.side == "ours":
            variables["EDGE0_BACKEND"] = "cpu" if self._tiny else "cuda"
        self.connection, theirs = Pipe()
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(theirs.fileno())]
        self.process = psutil.Popen(command, env=variables, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        theirs.close()
        self.connection.send(self._task)

    def signal(self, action: str) -> None:
        """Suspend, resume or kill the process, with the compilers that it has started."""
        with suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()

    def receive(self) -> Any:
        """Return the next message, or ``None`` once the process has ended."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return None


@contextmanager
def _alone(others: list[Worker], lock: Path) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            for other in others:
                other.signal("suspend")
            yield
        finally:
            for other in others:
                other.signal("resume")


def _turn(worker: Worker, running: list[Worker], lock: Path) -> Any:
    with _alone([other for other in running if other is not worker], lock):
        worker.connection.send("go")
        if worker.connection.poll(_LONGEST_TURN):
            return worker.receive()
    worker.signal("kill")
    return None


def reports(
    waiting: list[Worker], processes: int, gigabytes: float, seconds: float, lock: Path
) -> Iterator[tuple[Worker, dict[str, Any]]]:
    """Yield each figure or error as it comes. A worker that is over the budget by itself runs alone."""
    waiting, running, deadline = list(waiting), list[Worker](), time.monotonic() + seconds
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for worker in list(waiting):
                fits = sum(each.gigabytes for each in (worker, *running)) <= gigabytes
                if not running or (fits and len(running) < processes):
                    waiting.remove(worker)
                    worker.start()
                    running.append(worker)
            by_connection = {worker.connection: worker for worker in running}
            for connection in wait(by_connection, timeout=1)[:1]:
                worker = by_connection[connection]
                message = worker.receive()
                if message == "turn":
                    message = _turn(worker, running, lock)
                if message is not None:
                    yield worker, message
                    continue
                running.remove(worker)
                if status := worker.process.wait():
                    yield worker, {"error": f"the process ended with status {status}"}
        for worker in (*running, *waiting):
            yield worker, {"error": "out of time"}
    finally:
        for worker in running:
            worker.signal("kill")
