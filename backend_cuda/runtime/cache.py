"""The on-disk store of compiled kernels."""

import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from backend_cuda.runtime import backend
from backend_cuda.runtime.counters import count

KERNELS = "kernels"
"""The subfolder of our own."""
_DIGEST = hashlib.sha256().digest_size


def root() -> Path:
    """Return the folder for everything that this package caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "edge0-cuda")
    folder = Path(os.environ.get("EDGE0_CACHE_DIR") or default)
    try:
        return folder.expanduser()
    except RuntimeError:
        cause = f"the kernel cache is {folder}, but {folder.parts[0]} is no home folder"
        raise backend.BackendError(
            backend.active or os.environ.get(backend.VARIABLE, "cuda"), cause, "set EDGE0_CACHE_DIR to a full path"
        ) from None


def private_folder(name: str) -> Path | None:
    """Return a subfolder that no other user can put code in, or warn and return ``None``."""
    folder = root() / name
    try:
        for path in (folder.parent, folder):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = path.stat()
            if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(f"other users can write to {path}")
    except OSError as error:
        warn(error)
        return None
    return folder


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the bytes stored under ``key``, building them if they are absent or damaged."""
    folder = private_folder(KERNELS)
    if folder and (stored := read(folder / key)) is not None:
        count("cache", "hits")
        return stored
    count("cache", "compiles")
    payload = build()
    if folder:
        write(folder / key, payload)
    return payload


def read(path: Path) -> bytes | None:
    """Return what :func:`write` stored, unless it is absent or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data[_DIGEST:] if hashlib.sha256(data[_DIGEST:]).digest() == data[:_DIGEST] else None


def write(path: Path, payload: bytes) -> None:
    """Publish by rename, so that readers see the whole file or none."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.chmod(0o644)
            draft.replace(path)
    except OSError as error:
        warn(error)


def warn(error: OSError) -> None:
    warnings.warn(
        f"edge0-cuda cannot cache kernels in {root()} ({error.strerror or error}), so each run compiles them. "
        "Set EDGE0_CACHE_DIR to a folder that only you can write to.",
        stacklevel=1,
    )
