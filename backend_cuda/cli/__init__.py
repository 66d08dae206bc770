"""The ``edge0-cuda`` command. Each subcommand is a module with a docstring, ``configure(parser)`` and ``run(args)``."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from backend_cuda.cli.errors import CommandError, blaming, message

__all__ = ["COMMANDS", "CommandError", "main", "select_backend"]

COMMANDS = ("bench", "explain", "checkpoint", "demo", "doctor", "parity", "warm")
"""They import MLX only inside ``run``, so that ``--help`` and ``doctor`` work on a broken installation."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="edge0-cuda", description="Run unchanged MLX code on NVIDIA GPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="replace"
        )  # A path or a model's answer may have what the terminal's encoding lacks.
    try:
        args = parser.parse_args(argv)
        model = getattr(args, "model", None)
        with blaming(f"run the model {str(model)!r}") if model else nullcontext():
            status = int(args.run(args) or 0)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
            return 128 + signal.SIGPIPE
        if (text := message(error)) is None:
            raise
        print(f"edge0-cuda: {text}", file=sys.stderr)
        return 1


def select_backend() -> str:
    """Activate the backend that ``EDGE0_BACKEND`` names, or ``cuda`` if it is unset, and return its name."""
    from backend_cuda import activate
    from backend_cuda.runtime import backend

    name = backend.parse(os.environ.get(backend.VARIABLE, "").strip() or "cuda")
    activate(name)
    return name
