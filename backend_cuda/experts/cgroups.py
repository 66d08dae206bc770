"""The memory that Linux's control groups leave to this process, as set by a container, Slurm or systemd."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

_SELF = Path("/proc/self")


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]
    """The rows of ``memory.stat`` that count files' pages, which the kernel gives up when it must."""


_BY_FILE_SYSTEM = {
    "cgroup": _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    "cgroup2": _Files(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


def headroom(own: int) -> Iterator[int]:
    """Yield the bytes left under each limit. A group holds at least the process's ``own`` bytes."""
    for group, files in _groups():
        for name in files.limits:
            with suppress(OSError, ValueError):  # An absent limit is no file, or the word "max".
                yield int((group / name).read_bytes()) - max(own, _used(group, files))


def _used(group: Path, files: _Files) -> int:
    try:
        rows = dict(map(str.split, _lines(group / "memory.stat")))
        return int((group / files.usage).read_bytes()) - sum(int(rows.get(name, 0)) for name in files.cached)
    except (OSError, ValueError):
        return 0


def _groups() -> Iterator[tuple[Path, _Files]]:
    """Yield the folders of the process's group and of its ancestors, as far as they are mounted."""
    paths = {}
    for line in _lines(_SELF / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePath(path)
    for line in _lines(_SELF / "mountinfo"):
        mount, _, source = line.partition(" - ")
        (root, folder), kind = mount.split(" ")[3:5], source.partition(" ")[0]
        if kind in paths and paths[kind].is_relative_to(root):
            own = paths[kind].relative_to(root)
            yield from ((folder / Path(each), _BY_FILE_SYSTEM[kind]) for each in (own, *own.parents))


def _lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines())) if path.exists() else []
