"""The ``edge0-cuda`` command. Each subcommand is a module with a docstring, ``configure(parser)`` and ``run(args)``."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from backend_cuda.runtime.backend import BackendError

COMMANDS = ("bench", "explain", "checkpoint", "demo", "doctor", "parity", "warm")
"""They import MLX only inside ``run``, so that ``--help`` and ``doctor`` work on a broken installation."""


class CommandError(Exception):
    """A problem that the user can mend. It is printed without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="edge0-cuda", description="Run unchanged MLX code on NVIDIA GPUs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except (BackendError, CommandError) as error:
        print(f"edge0-cuda: {error}", file=sys.stderr)
        return 1


def select_backend() -> str:
    """Activate the backend that ``EDGE0_BACKEND`` names, or ``cuda`` if it is unset, and return its name."""
    import os

    from backend_cuda import activate
    from backend_cuda.runtime import backend

    name = backend.parse(os.environ.get(backend.VARIABLE, "").strip() or "cuda")
    activate(name)
    return name
