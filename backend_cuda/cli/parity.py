"""Record stock MLX's results, above all on a Mac, or check this backend against a recording."""

import argparse
import os
import platform
from importlib import metadata, util
from pathlib import Path

import backend_cuda
from backend_cuda.cli import CommandError, checks, select_backend


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    record = actions.add_parser("record", help="write stock MLX's inputs and outputs to a new file")
    record.add_argument("file", type=checks.output)
    record.add_argument("--model", type=checks.path, metavar="DIR", help="also record this mlx-lm checkpoint's logits")
    record.add_argument("--cpu", action="store_true", help="record MLX's CPU kernels even where there is a GPU")
    record.set_defaults(action=_record)
    check = actions.add_parser("check", help="replay a recording on this backend")
    check.add_argument(
        "file", type=checks.path, nargs="?", help="default: the recording from MLX on a CPU that is shipped"
    )
    check.add_argument(
        "--model",
        type=checks.path,
        metavar="DIR",
        help="the recorded checkpoint (default: its namesake beside the file)",
    )
    check.add_argument("--only", default="", metavar="TEXT", help="replay only the cases whose name contains TEXT")
    check.set_defaults(action=_check)


def run(args: argparse.Namespace) -> None:
    from backend_cuda.parity.recording import ParityError

    if not (util.find_spec("mlx") and util.find_spec("mlx_lm")):
        raise CommandError("parity needs MLX and mlx-lm. Fix: install edge0-cuda with the extra cuda12, cuda13 or cpu.")
    try:
        args.action(args)
    except ParityError as error:
        raise CommandError(error) from error


def _record(args: argparse.Namespace) -> None:
    if args.file.exists():
        raise CommandError(f"{args.file} exists. Remove it, or choose another name.")
    backend_cuda.deactivate()
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Some GPUs otherwise keep 10 bits of each float32 operand.

    import mlx.core as mx

    from backend_cuda.parity import cases, compare, models, recording

    if args.cpu:
        mx.set_default_device(mx.cpu)
    on_cpu = mx.default_device() == mx.cpu
    wanted = [*([models.checkpoint_case(args.model)] if args.model else []), *cases.op_cases(), *models.tiny_cases()]
    recorded = []
    for case in wanted:
        try:
            recorded.append(compare.record(case, args.model, sum_in_float32=on_cpu))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            print(f"left out {case.name}, which this MLX cannot run: {error}")
    origin = {
        "device": "cpu" if on_cpu else "metal" if mx.metal.is_available() else "cuda",
        "chip": mx.device_info().get("device_name", "") if hasattr(mx, "device_info") else platform.processor(),
        "system": f"{platform.system()} {platform.machine()}",
        "half precision": "summed in float32" if on_cpu else "native",
        "mlx": mx.__version__,
        **{name: metadata.version(name) for name in ("mlx-lm", "edge0-cuda")},
    }
    if not recorded:
        raise CommandError("this MLX ran none of the cases. Try --cpu.")
    recording.write(args.file, recording.Recording(origin, recorded))
    print(f"Wrote {len(recorded)} of {len(wanted)} cases to {args.file} ({_describe(origin)})")


def _check(args: argparse.Namespace) -> None:
    from backend_cuda.parity import recording

    path = args.file or recording.SHIPPED
    recorded = recording.read(path)
    if args.model and not any(case.op == "checkpoint" for case in recorded.cases):
        raise CommandError(f"{path} holds no checkpoint. Record it with --model too.")
    cases = [case for case in recorded.cases if args.only in case.name]
    if not cases:
        raise CommandError(f"no case in {path} has {args.only!r} in its name")
    backend = select_backend()

    from backend_cuda.parity import compare

    width, misses = max(len(case.name) for case in cases), 0
    print(f"Recorded with {_describe(recorded.origin)}\n{'case':<{width}}    error  tolerance")
    for case in cases:
        try:
            verdict = compare.check(case, args.model or path.parent / Path(case.label).name)
            passed, figures = verdict.passed, f"{verdict.error:7.1e}    {verdict.tolerance:7.1e}"
        except (recording.ParityError, RuntimeError, ValueError, IndexError) as error:
            passed, figures = False, f"did not run: {error}"
        misses += not passed
        print(f"{case.name:<{width}}  {figures}  {'ok' if passed else 'MISS'}", flush=True)
    sides = f"the {backend} backend against MLX on {recorded.origin['device']}"
    if misses:
        raise CommandError(f"{misses} of {len(cases)} cases missed: {sides}")
    print(f"All {len(cases)} cases passed: {sides}")


def _describe(origin: dict[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in origin.items())
