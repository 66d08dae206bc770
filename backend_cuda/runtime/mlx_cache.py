"""The folder for the kernels that MLX compiles for itself.

MLX writes a kernel's files in place, and later loads whatever it finds under the kernel's name. So no two processes
share a folder. Each locks a slot, clears it of anything that is not whole, and links in what the other slots have.
"""

import atexit
import fcntl
import hashlib
import json
import os
import platform
import shutil
import struct
import tempfile
import warnings
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from backend_cuda.runtime import cache as disk
from backend_cuda.runtime.probe import NVRTC, Gpu
from backend_cuda.runtime.versions import MLX_BUILDS

Sizes = dict[str, list[int]]
"""By a kernel's name, the bytes of each of its ``_LOADED`` files."""

_SLOT = "edge0-slot-"
_SIZES = "sizes"
_LOADED = (".ptx", ".txt")
"""The cubin, and the names of its functions."""
_WRITTEN_LAST = ".cu"
_BUILT_WITH = ("mlx", *MLX_BUILDS, *NVRTC.values())
_ELF_HEADER = struct.Struct("<4s28x2Q6x4H2x")


def folder(packages: dict[str, str], gpus: Sequence[Gpu]) -> Path:
    """Return a folder that this process alone uses until it ends."""
    archs = sorted({gpu.arch for gpu in gpus})
    if len(archs) > 1:
        warnings.warn(
            "edge0-cuda cannot cache MLX's kernels for GPUs of different architectures, so each run compiles them. "
            "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES.",
            stacklevel=1,
        )
        return _take(None)
    build = repr([platform.machine(), *map(packages.get, _BUILT_WITH)]).encode()
    name = f"mlx-{packages.get('mlx', 'source')}-sm{archs[0]}-{hashlib.sha256(build).hexdigest()[:8]}"
    shared = disk.private_folder(name)
    return _take(shared and shared.absolute())


def is_slot(path: str) -> bool:
    """Tell a folder that a parent process passed on from one that the user chose."""
    return Path(path).name.startswith(_SLOT)


@cache
def _take(shared: Path | None) -> Path:
    """MLX reads its variable once, so a process keeps its slot."""
    slot = (shared and _lock(shared)) or Path(_scratch(shared).name)
    kept = _whole(slot)
    for name in _names(slot) - kept.keys():
        for suffix in (*_LOADED, _WRITTEN_LAST):
            (slot / f"{name}{suffix}").unlink(missing_ok=True)
    for other in set(shared.glob(f"{_SLOT}*") if shared else ()) - {slot}:
        for name, sizes in _whole(other, besides=kept).items():
            if _link(name, other, slot):
                kept[name] = sizes
    _record(slot, kept)
    atexit.register(lambda: _record(slot, _recorded(slot) | _whole(slot)))
    return slot


def _lock(shared: Path) -> Path | None:
    """Return the first free slot. The system frees it when the process ends, in whatever way."""
    for number in count():
        slot = shared / f"{_SLOT}{number}"
        try:
            slot.mkdir(0o700, exist_ok=True)
            lock = os.open(slot / "lock", os.O_RDWR | os.O_CREAT, 0o644)
        except OSError:  # The cache may be read-only.
            break
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return slot
        except OSError as error:
            os.close(lock)
            if not isinstance(error, BlockingIOError):
                disk.warn(error)
                break
    return None


@cache
def _scratch(shared: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_SLOT)


def _names(slot: Path) -> set[str]:
    """MLX cuts a long name into folders."""
    start = len(str(slot)) + 1
    paths = (f"{parent}/{file}"[start:] for parent, _, files in os.walk(slot) for file in files)
    return {path.rpartition(".")[0] for path in paths if path.endswith((*_LOADED, _WRITTEN_LAST))}


def _whole(slot: Path, besides: Container[str] = ()) -> Sizes:
    """Return the kernels that have their recorded sizes, and the new ones that MLX has finished writing."""
    recorded, found = _recorded(slot), {}
    for name in (each for each in _names(slot) if each not in besides):
        stem = f"{slot}/{name}"
        with suppress(OSError, struct.error):
            if name in recorded or _is_finished(stem):
                sizes = [os.stat(stem + suffix).st_size for suffix in _LOADED]
                if sizes == recorded.get(name, sizes):
                    found[name] = sizes
    return found


def _is_finished(stem: str) -> bool:
    """A cubin ends with the tables that its header lists. What passes is flushed, so that it outlasts a power cut."""
    if not os.stat(stem + _WRITTEN_LAST).st_size:
        return False
    with open(stem + _LOADED[0], "rb") as code, open(stem + _LOADED[1], "rb") as names:
        image = code.read()
        magic, programs, sections, program_size, program_count, section_size, section_count = _ELF_HEADER.unpack_from(
            image
        )
        end = max(programs + program_size * program_count, sections + section_size * section_count)
        if magic != b"\x7fELF" or len(image) < end or not any(image[end - section_size : end]):
            return False
        for file in (code, names):
            with suppress(OSError):  # Not every file system can.
                os.fsync(file.fileno())
        return names.read().endswith(b"\n")


def _link(name: str, source: Path, slot: Path) -> bool:
    paths = [(source / f"{name}{suffix}", slot / f"{name}{suffix}") for suffix in _LOADED]
    try:
        paths[0][1].parent.mkdir(parents=True, exist_ok=True)
        for old, new in paths:
            try:
                os.link(old, new)
            except OSError:  # Another file system, or another user's file.
                shutil.copyfile(old, new)
    except OSError:
        for _, new in paths:
            new.unlink(missing_ok=True)
        return False
    return True


def _recorded(slot: Path) -> Sizes:
    return json.loads(disk.read(slot / _SIZES) or b"{}")


def _record(slot: Path, sizes: Sizes) -> None:
    if sizes != _recorded(slot) and slot.exists():
        disk.write(slot / _SIZES, json.dumps(sizes).encode())
