"""Seeded tensors, written straight into safetensors files at the speed of the disk.

A tensor is a run of windows at random offsets into one block of random values, so nothing large is ever generated.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, chain, zip_longest
from math import prod, sqrt
from pathlib import Path

import numpy as np

GROUP_SIZE = 64
_WINDOW = 1 << 20
_ITEM_BYTES = {"U32": 4, "F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class Tensor:
    """Uniform values of this mean and standard deviation, or random bits if the dtype is ``U32``."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "BF16"
    mean: float = 0
    deviation: float = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * _ITEM_BYTES[self.dtype]


def dense(name: str, *shape: int, dtype: str = "BF16", gain: float = 1) -> Tensor:
    """Return a matrix that multiplies the size of its input by about ``gain``."""
    return Tensor(name, shape, dtype, deviation=gain / sqrt(shape[-1]))


def quantized(module: str, *shape: int, gain: float = 1, bits: int = 4) -> list[Tensor]:
    """Return such a matrix in MLX's affine format."""
    *rows, width = shape
    scale, middle = gain / sqrt(width * (4**bits - 1) / 12), (2**bits - 1) / 2
    groups = (*rows, width // GROUP_SIZE)
    return [
        Tensor(f"{module}.weight", (*rows, width * bits // 32), "U32"),
        Tensor(f"{module}.scales", groups, "BF16", scale, scale / 8),
        Tensor(f"{module}.biases", groups, "BF16", -middle * scale, -middle * scale / 8),
    ]


def save(folder: Path, files: dict[str, Sequence[Tensor]], seed: int) -> None:
    """Write each list of tensors to the file of that name."""
    bits = np.random.default_rng(seed).integers(1 << 32, size=2 * _WINDOW, dtype=np.uint32)
    block = cache(partial(_block, bits))

    def write(path: Path, start: int, tensor: Tensor) -> None:
        with path.open("r+b") as file:
            file.seek(start)
            for window in _windows(tensor, seed):
                file.write(block(tensor.dtype, tensor.mean, tensor.deviation)[window].data)

    jobs = [
        [(folder / name, *placed) for placed in zip(_write_header(folder / name, tensors), tensors, strict=False)]
        for name, tensors in files.items()
    ]
    # Writes to one file wait for each other, so the files take turns.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(lambda job: write(*job), filter(None, chain(*zip_longest(*jobs)))))


def _write_header(path: Path, tensors: Sequence[Tensor]) -> list[int]:
    """Start the file, and return where each tensor goes."""
    edges = [0, *accumulate(tensor.nbytes for tensor in tensors)]
    entries = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": edges[index : index + 2]}
        for index, tensor in enumerate(tensors)
    }
    header = json.dumps({"__metadata__": {"format": "mlx"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return [8 + len(header) + edge for edge in edges]


def _block(bits: np.ndarray, dtype: str, mean: float, deviation: float) -> np.ndarray:
    if dtype == "U32":
        return bits
    values = bits.view(np.int32).astype(np.float32) * np.float32(deviation * sqrt(3) / 2**31) + np.float32(mean)
    if dtype == "BF16":
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return values.astype(np.float16) if dtype == "F16" else values


def _windows(tensor: Tensor, seed: int) -> Iterator[slice]:
    """Biases take the windows of their scales, which centres every group on zero."""
    random = np.random.default_rng([seed, zlib.crc32(tensor.name.replace(".biases", ".scales").encode())])
    for left in range(prod(tensor.shape), 0, -_WINDOW):
        start = int(random.integers(_WINDOW))
        yield slice(start, start + min(left, _WINDOW))
