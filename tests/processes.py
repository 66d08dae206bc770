"""Run fresh Python processes, for what happens once per process."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

TESTS = Path(__file__).parent
"""A process that starts in this folder can import the tests' helpers."""


def environment(**variables):
    """Return this process's environment, offline, with no backend selected unless ``variables`` does so."""
    inherited = {name: value for name, value in os.environ.items() if name != "EDGE0_BACKEND"}
    return inherited | {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in variables.items()}


def run(*command, cwd=None, status=0, **variables):
    """Return the finished process, whose exit status must be ``status``."""
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(**variables), capture_output=True, encoding="utf-8"
    )
    assert process.returncode == status, f"status {process.returncode}\n{process.stdout}{process.stderr}"
    return process


def python(source, **keywords):
    return run(sys.executable, "-c", dedent(source), **keywords)
