"""A decode step's timeline in Chrome's trace format, which ui.perfetto.dev opens."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from backend_cuda.compiler.timeline import TimedCall, TimedLaunch, TimedMegakernel

Event = dict[str, Any]
_PROCESS = 1
_LAUNCH_TRACK = 1


def trace(launches: Sequence[TimedLaunch]) -> dict[str, Any]:
    """Launches are timed one at a time, so they are drawn end to end. Arrows lead from a phase to those that wait."""
    events = [
        {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": "decode step"}},
        {"ph": "M", "pid": _PROCESS, "tid": _LAUNCH_TRACK, "name": "thread_name", "args": {"name": "launches"}},
    ]
    origin, arrows = 0.0, count(1)
    for launch in launches:
        name = launch.name if isinstance(launch, TimedCall) else "megakernel"
        events.append(_slice(name, "launch", _LAUNCH_TRACK, origin, origin + launch.microseconds))
        if isinstance(launch, TimedMegakernel):
            events += _phases(launch, origin, arrows)
        origin += launch.microseconds
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _phases(launch: TimedMegakernel, origin: float, arrows: Iterator[int]) -> Iterator[Event]:
    started, ready, finished = ((times + origin).tolist() for times in (launch.started, launch.ready, launch.finished))
    tracks = _tracks(started, finished)
    for i, (task, dependencies) in enumerate(zip(launch.tasks, launch.dependencies(), strict=True)):
        if ready[i] > started[i]:
            yield _slice("wait", "wait", tracks[i], started[i], ready[i])
        details = {"phase": i, "blocks": task.code.blocks, "code": f"body{task.code.body}", "waits for": dependencies}
        yield _slice(str(task.phase), "phase", tracks[i], ready[i], finished[i]) | {"args": details}
        for earlier in dependencies:
            # Each end of an arrow belongs to the slice that is open at its time.
            arrow = {"name": "wait", "cat": "dependency", "id": next(arrows), "pid": _PROCESS}
            yield arrow | {"ph": "s", "tid": tracks[earlier], "ts": round(ready[earlier] + 0.001, 3)}
            yield arrow | {"ph": "f", "bp": "e", "tid": tracks[i], "ts": round(ready[i] + 0.001, 3)}


def _tracks(started: Sequence[float], finished: Sequence[float]) -> dict[int, int]:
    """Put each phase on the first track that is free, as the slices of one track must not overlap."""
    tracks, busy_until = {}, list[float]()
    for i in sorted(range(len(started)), key=started.__getitem__):
        free = next((track for track, end in enumerate(busy_until) if end < started[i]), len(busy_until))
        if free == len(busy_until):
            busy_until.append(0.0)
        busy_until[free] = finished[i]
        tracks[i] = _LAUNCH_TRACK + 1 + free
    return tracks


def _slice(name: str, category: str, track: int, start: float, end: float) -> Event:
    start, end = round(start, 3), round(end, 3)  # Whole nanoseconds.
    times = {"ts": start, "dur": round(end - start, 3)}
    return {"ph": "X", "name": name, "cat": category, "pid": _PROCESS, "tid": track, **times}
