"""A checkpoint's safetensors files, read in place."""

import json
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

_LONGEST_HEADER = 100 << 20


class CheckpointError(OSError):
    """A file is damaged, or changed while its experts were streaming."""


def missing_shards(folder: Path) -> list[str]:
    """Name the absent files of a model's index. A converted model may keep an index that names none of its own."""
    index = folder / "model.safetensors.index.json"
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        absent = sorted(name for name in shards if not (folder / name).exists())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # mlx-lm needs no index.
        return []
    return absent if len(absent) < len(shards) else []


def check_shards(folder: Path) -> None:
    """Raise if one of a model's files is absent or damaged."""
    if absent := missing_shards(folder):
        raise CheckpointError(f"{folder} lacks {', '.join(absent)}. Download or copy the model again.")
    for path in folder.glob("model*.safetensors"):
        Shard(str(path))


class Shard:
    """One file, open for reading."""

    def __init__(self, path: str) -> None:
        self.path, self._file = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
        self.version = self._version()
        size, start = self.version[2], 8 + int.from_bytes(os.pread(self._file, 8, 0), "little")
        if start > min(size, _LONGEST_HEADER):
            raise self._damaged(f"its header claims {start:,} of its {size:,} bytes")
        try:
            header = json.loads(os.pread(self._file, start - 8, 8))
            spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
            self.tensors = {name: Span(self, start + first, end - first) for name, (first, end) in spans.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"its header is not that of a safetensors file ({error})") from None
        for name, span in self.tensors.items():
            if not start <= span.start <= span.start + span.size <= size:
                raise self._damaged(f"{name} lies at bytes {span.start:,} to {span.start + span.size:,} of {size:,}")

    def _version(self) -> tuple[int, ...]:
        status = os.fstat(self._file)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is cut short or damaged: {cause}. Download or copy it again.")

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while its experts were streaming. Load the model again.")

    def confirm(self) -> None:
        """Raise unless what was read so far came from the file as it was opened."""
        if self._version() != self.version:
            raise self._changed()

    def read(self, start: int, into: np.ndarray, forget: bool) -> None:
        """Fill ``into``. With ``forget``, leave no second copy in the page cache."""
        try:
            count = os.preadv(self._file, [into.data], start)
        except OSError as error:
            raise CheckpointError(f"Reading {into.size:,} bytes at {start:,} of {self.path} failed: {error}") from None
        if count != into.size:
            raise self._changed()
        if forget:
            os.posix_fadvise(self._file, start, count, os.POSIX_FADV_DONTNEED)


class Span(NamedTuple):
    """Where a tensor, or one expert of it, is stored."""

    shard: Shard
    start: int
    size: int

    def split(self, count: int) -> list["Span"]:
        size = self.size // count
        return [Span(self.shard, self.start + i * size, size) for i in range(count)]
