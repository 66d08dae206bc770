"""Save over files that are still being read, as those of a streaming model are.

MLX empties a file and writes into it. Here the new file is written beside the old one and then takes its name, so the
old one stays whole until then, and stays readable through what has it open.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_SHARDS = "model*.safetensors"
"""mlx-lm loads every such file of a folder, whatever its index says."""


def is_read(paths: Collection[Path]) -> bool:
    """Say whether this process has one of the files open for reading, as a lazy or streaming array does."""
    for file in psutil.Process().open_files() if paths else ():
        with suppress(OSError):  # It may have been closed since.
            if getattr(file, "mode", "r") == "r" and any(
                os.path.samestat(os.fstat(file.fd), path.stat()) for path in paths
            ):
                return True
    return False


def shards(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_SHARDS) if path.is_file()]


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield where to write what replaces ``path``."""
    with _beside(path.resolve()) as scratch:
        yield (draft := Path(scratch, path.name))
        _publish({path: draft})


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yield where to write a model that replaces the one in ``folder``. Nothing changes until all of it is written."""
    with _beside(folder / _SHARDS) as scratch:
        yield Path(scratch)
        drafts = {folder / path.relative_to(scratch): path for path in Path(scratch).rglob("*") if path.is_file()}
        stale = [path for path in shards(folder) if path not in drafts]
        _publish(drafts)
    for path in stale:
        kept = path.rename(path.with_name(f"{path.name}.replaced"))
        print(f"edge0-cuda: {path.name} would be loaded with the new weights, so it is now {kept}.", file=sys.stderr)


def _beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".edge0-saving-", dir=path.parent)


def _publish(drafts: dict[Path, Path]) -> None:
    """As when MLX writes, a link is followed and a file keeps its mode. The renames come after all else."""
    with ExitStack() as stack:
        ready = {}
        for path, draft in drafts.items():
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            moved = ready[target] = Path(shutil.move(draft, stack.enter_context(_beside(target))))
            with moved.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                target.open("r+b").close()  # Renaming would pass over a file that is read-only.
                shutil.copymode(target, moved)
        for target, moved in ready.items():
            moved.replace(target)
