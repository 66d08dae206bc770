"""Print how a model's decode step is fused, and where its time goes."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any

import backend_cuda
from backend_cuda.cli import CommandError, bench, checks, select_backend

if TYPE_CHECKING:
    from backend_cuda.compiler.megakernel.tasks import Task
    from backend_cuda.compiler.timeline import TimedCall, TimedLaunch, TimedMegakernel

_WARM_UP_STEPS, _TIMED_STEPS = 2, 7
_NAME_WIDTH = 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=bench.MODEL_HELP)
    parser.add_argument("--context", type=int, default=128, help="tokens in the cache (default: %(default)s)")
    parser.add_argument(
        "--timeline", type=checks.output, metavar="FILE", help="write each phase's times as JSON, for ui.perfetto.dev"
    )


def run(args: argparse.Namespace) -> None:
    if select_backend() != "cuda":
        raise CommandError("explain times kernels, so it needs EDGE0_BACKEND=cuda")
    if args.context < 1:
        raise CommandError("--context must be at least 1")
    print(*explain(bench.load(args.model), args.context, args.timeline), sep="\n")


def explain(model: Any, context: int, timeline_file: Path | None = None) -> Iterator[str]:
    from backend_cuda.cli import perfetto

    launches = _median_step(model, context)
    if not launches:
        counters = backend_cuda.stats().get("step", {})
        reasons = [name.removeprefix("declined: ") for name in counters if name.startswith("declined: ")]
        cause = f"of {reasons[-1]}" if reasons else "the step compiler is off"
        yield f"Nothing is fused, and the step runs op by op on the GPU, because {cause}."
        if timeline_file:
            yield "So there is no timeline to write."
        return
    yield from report(launches, len(model.layers))
    if timeline_file:
        timeline_file.write_text(json.dumps(perfetto.trace(launches)))
        yield f"\nOpen {timeline_file} in https://ui.perfetto.dev for the timeline."


def _prefill(model: Any, context: int) -> tuple[int, list[Any]]:
    """Return the first token after a prompt, and the cache."""
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache

    from backend_cuda.cli.timing import prompt

    cache = make_prompt_cache(model)
    token, _ = next(generate_step(prompt(context), model, max_tokens=1, prompt_cache=cache))
    return token, cache


def _median_step(model: Any, context: int) -> list["TimedLaunch"]:
    """Decode some tokens, and return the launches of the step that took the median time."""
    import mlx.core as mx

    from backend_cuda.compiler import timeline

    token, cache = _prefill(model, context)
    steps = []
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        with timeline.recording() as launches:
            mx.eval(model(mx.array([[token]], mx.int32), cache=cache))
        steps.append(launches)
    return sorted(steps[_WARM_UP_STEPS:], key=_microseconds)[_TIMED_STEPS // 2]


def report(launches: Sequence["TimedLaunch"], layers: int) -> Iterator[str]:
    """A phase's time runs from the end of the last phase that it reads. Phases overlap, so the times do not add up."""
    from backend_cuda.compiler.timeline import TimedCall

    calls = [each for each in launches if isinstance(each, TimedCall)]
    kernels = [each for each in launches if not isinstance(each, TimedCall)]
    rows = _phase_rows(kernels)
    phases, in_sequence = sum(len(row.times) for row in rows), sum(len(row.critical_times) for row in rows)
    total = _microseconds(kernels)
    if calls:
        yield f"{len(kernels)} megakernels of {phases} phases take {total:,.0f} us, with {len(calls)} calls among them."
    else:
        yield f"One launch of {phases} phases takes {total:,.0f} us. Nothing stays unfused."
    yield f"Each of {layers} layers has {phases / layers:.1f} phases, {in_sequence / layers:.1f} in sequence.\n"
    yield "count  blocks      MB  us each  us on the critical path  phase"
    for row in rows:
        phase, blocks = row.task.phase, row.task.code.blocks
        sizes = f"{len(row.times):5} {blocks:7} {phase.weight_bytes / 1e6:7.1f}"
        yield f"{sizes} {mean(row.times):8.1f} {sum(row.critical_times):24.0f}  {str(phase)[:_NAME_WIDTH]}"
    if calls:
        yield from _report_calls(calls)


@dataclass
class _Row:
    """Phases that are alike, of which ``task`` is the first."""

    task: "Task"
    times: list[float] = field(default_factory=list)
    critical_times: list[float] = field(default_factory=list)


def _phase_rows(kernels: Sequence["TimedMegakernel"]) -> list[_Row]:
    rows: dict[tuple[str, int, int], _Row] = {}
    for kernel in kernels:
        finished = kernel.finished.tolist()
        last_awaited = [max(each, key=finished.__getitem__, default=None) for each in kernel.dependencies()]
        critical = set[int]()
        number: int | None = int(kernel.finished.argmax())
        while number is not None:
            critical.add(number)
            number = last_awaited[number]
        for number, (task, awaited) in enumerate(zip(kernel.tasks, last_awaited, strict=True)):
            row = rows.setdefault((str(task.phase), task.code.blocks, task.phase.weight_bytes), _Row(task))
            time = finished[number] - (0 if awaited is None else finished[awaited])
            row.times.append(time)
            if number in critical:
                row.critical_times.append(time)
    return list(rows.values())


def _report_calls(calls: Sequence["TimedCall"]) -> Iterator[str]:
    times = defaultdict[str, list[float]](list)
    for call in calls:
        times[call.name].append(call.microseconds)
    yield "\ncount  us each, with the host's launch and wait  call"
    for name, each in times.items():
        yield f"{len(each):5} {mean(each):41.1f}  {name}"


def _microseconds(launches: Sequence["TimedLaunch"]) -> float:
    return sum(each.microseconds for each in launches)
