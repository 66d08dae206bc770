"""Print how a model's decode step is fused, and where its time goes."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from backend_cuda.cli import CommandError, bench, select_backend


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=bench.MODEL_HELP)
    parser.add_argument("--context", type=int, default=128, help="tokens in the cache (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    if select_backend() != "cuda":
        raise CommandError("explain times kernels, so it needs EDGE0_BACKEND=cuda")
    if args.context < 1:
        raise CommandError("--context must be at least 1")
    print(*explain(bench.load(args.model), args.context), sep="\n")


def explain(model: Any, context: int) -> Iterator[str]:
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache

    from backend_cuda.cli.timing import prompt
    from backend_cuda.compiler import megakernel
    from backend_cuda.compiler.ir.graph import Unsupported
    from backend_cuda.kv.trace_step import sized, trace_step
    from backend_cuda.kv.sessions import Session
    from backend_cuda.runtime import device

    cache = make_prompt_cache(model)
    token, _ = next(generate_step(prompt(context), model, max_tokens=1, prompt_cache=cache))
    tokens, gpu = mx.array([[token]], mx.int32), device.target()
    assert gpu
    try:
        session = Session(cache)
        outputs = trace_step(lambda caches, arrays: [model(arrays[0], cache=caches)], session, [tokens])
        runner = megakernel.build(sized(outputs, session.capacities), gpu)
    except Unsupported as reason:
        yield f"Nothing is fused, and the step runs op by op on the GPU, because of {reason}."
        return
    session.prepare()
    yield from report(runner, [*session.arrays, tokens], session.integers(), len(model.layers))


def report(runner: Any, arrays: list[Any], integers: list[int], layers: int) -> Iterator[str]:
    """A phase's time runs from the end of the last phase that it reads. Phases overlap, so the times do not add up."""
    import numpy as np

    from backend_cuda.compiler.ir.graph import Op
    from backend_cuda.compiler.megakernel.assembly import weight_bytes

    runs = np.array([runner.finish_times(arrays, integers) for _ in range(8)])
    finished = np.median(runs - runs.min(1, keepdims=True), 0) / 1000
    placed, storing = runner.program.placed, runner.program.schedule.storing
    number = {each.phase: i for i, each in enumerate(placed)}
    before = [
        max((number[storing[x]] for kind, x in each.arguments if kind == "counter"), key=finished.item, default=None)
        for each in placed
    ]
    critical, at = set(), int(finished.argmax())
    while at is not None:
        critical.add(at)
        at = before[at]  # type: ignore[assignment]
    kinds = defaultdict(list)
    for i, each in enumerate(placed):
        kinds[each.body].append(i)
    yield f"One launch of {len(placed)} phases takes {finished.max():,.0f} us. Nothing stays unfused."
    yield f"Each of {layers} layers has {len(placed) / layers:.1f} phases, {len(critical) / layers:.1f} in sequence.\n"
    yield "count  blocks      MB  us each  us on the critical path  phase"
    for members in kinds.values():
        first = placed[members[0]]
        times = {i: finished[i] - finished[before[i] or 0] * (before[i] is not None) for i in members}
        epilogue = "".join(f" {node.attrs['name']}" for node in first.phase.epilogue if node.op == Op.MAP)
        yield (
            f"{len(members):5} {first.blocks:7} {weight_bytes(first.phase) / 1e6:7.1f} "
            f"{np.mean([*times.values()]):8.1f} {sum(times[i] for i in critical & set(members)):24.0f}  "
            f"{first.phase.root}{epilogue[:60]}"
        )
