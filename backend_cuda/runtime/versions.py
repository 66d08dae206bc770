"""The versions of MLX and mlx-lm that work here, and the command that installs them."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from backend_cuda.runtime.backend import BackendError

RANGES = {"mlx": ("0.32.2", "0.33"), "mlx-lm": ("0.31.3", "0.33")}
"""The oldest version that is supported, and the first that is not. ``pyproject.toml`` has the same."""
MLX_BUILDS = {"mlx-cuda-13": "cuda13", "mlx-cuda-12": "cuda12", "mlx-cpu": "cpu"}
"""The packages that hold MLX's library, and the extra that installs each."""

_GLOBAL_SCALES = {"mlx-lm": "0.32.1", "mlx": "0.32.3"}
"""This mlx-lm passes ``gather_qmm`` an argument that MLX takes from this version on, though it accepts an older MLX."""


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check(backend: str, packages: dict[str, str]) -> None:
    """Refuse ``packages`` with every fault of their versions at once, and one command that mends them all."""
    if faults := list(_faults(packages)):
        raise BackendError(backend, ", and ".join(faults), reinstall(packages))


def reinstall(packages: dict[str, str]) -> str:
    """Return the fix that puts the newest supported MLX, of the same build, in place of the one in ``packages``.

    The old one must go first. Its library's package also lists files of ``mlx``, and would take the new ones with it.
    """
    builds = [name for name in MLX_BUILDS if name in packages]
    extras = {"mlx": f"[{MLX_BUILDS[builds[0]]}]" if builds else ""}
    names = [name for name in RANGES if name in packages]
    return replace(
        [*names, *builds], ["{}{}>={},<{}".format(name, extras.get(name, ""), *RANGES[name]) for name in names]
    )


def replace(old: Sequence[str], *new: Sequence[str]) -> str:
    """Return the fix that removes ``old``, then installs each of ``new``. An environment that uv filled has no pip."""
    ours = next(iter(metadata.distributions(name="edge0-cuda")), None)
    if ours and (ours.read_text("INSTALLER") or "").strip() == "uv":
        remove, install = (["uv", "pip", action, "--python", sys.executable] for action in ("uninstall", "install"))
    else:
        remove, install = ([sys.executable, "-m", "pip", *action] for action in (["uninstall", "-y"], ["install"]))
    commands = [[*remove, *old]] * bool(old) + [[*install, *arguments] for arguments in new]
    return f"run `{' && '.join(map(shlex.join, commands))}`"


def _faults(packages: dict[str, str]) -> Iterator[str]:
    found = {name: numbers(packages[name]) for name in RANGES if name in packages}
    unsupported = [name for name in found if not numbers(RANGES[name][0]) <= found[name] < numbers(RANGES[name][1])]
    for name in unsupported:
        yield f"{name} {packages[name]} is not supported"
    if "mlx" not in found:
        return
    for name in MLX_BUILDS:
        if packages.get(name, packages["mlx"]) != packages["mlx"]:
            yield f"mlx {packages['mlx']} does not match {name} {packages[name]}"
    passes, takes = (found.get(name, ()) >= numbers(_GLOBAL_SCALES[name]) for name in ("mlx-lm", "mlx"))
    if passes and not takes and not unsupported:
        yield f"mlx-lm {packages['mlx-lm']} needs mlx {_GLOBAL_SCALES['mlx']} or later, not {packages['mlx']}"
