"""The recording's file format. It needs NumPy, but no MLX."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

FORMAT, VERSION = "edge0-cuda-parity", "1"
SHIPPED = Path(__file__).with_name("mlx-cpu.safetensors")
"""Recorded by MLX on a CPU, not on Metal."""


class ParityError(Exception):
    """A recording or checkpoint that cannot be used."""


class Tensor(NamedTuple):
    """An array and MLX's name for its dtype. NumPy has no bfloat16, so ``data`` then holds the bits, as uint16."""

    data: np.ndarray
    dtype: str

    @classmethod
    def of(cls, values: np.ndarray, dtype: str | None = None) -> "Tensor":
        """Round ``values`` to ``dtype``."""
        dtype = dtype or values.dtype.name
        if dtype != "bfloat16":
            return cls(values.astype(dtype), dtype)
        bits = values.astype(np.float32).view(np.uint32)
        return cls(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), dtype)

    @property
    def values(self) -> np.ndarray:
        """The same numbers in float64."""
        data = (self.data.astype(np.uint32) << 16).view(np.float32) if self.dtype == "bfloat16" else self.data
        return data.astype(np.float64)


@dataclass(frozen=True)
class Case:
    """One call of ``op``. ``slack`` is how far the recorder's half precision was from its own float32."""

    op: str
    label: str
    options: dict[str, Any]
    inputs: dict[str, Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    slack: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.op} {self.label}"


@dataclass(frozen=True)
class Recording:
    """``origin`` holds the device and the versions."""

    origin: dict[str, str]
    cases: list[Case]


def write(path: Path, recording: Recording) -> None:
    """Create ``path``. Tensors are stored flat, and once however many cases use them."""
    tensors: dict[str, np.ndarray] = {}
    keys: dict[tuple[str, bytes], str] = {}

    def store(tensor: Tensor) -> list[Any]:
        key = keys.setdefault((tensor.data.dtype.name, tensor.data.tobytes()), str(len(keys)))
        tensors[key] = tensor.data.flatten()
        return [key, tensor.dtype, tensor.data.shape]

    cases = [
        vars(case) | {"inputs": {k: store(v) for k, v in case.inputs.items()}, "outputs": [*map(store, case.outputs)]}
        for case in recording.cases
    ]
    compact = json.JSONEncoder(separators=(",", ":")).encode
    metadata = {"format": FORMAT, "version": VERSION, "origin": compact(recording.origin), "cases": compact(cases)}
    with path.open("xb") as file:
        file.write(safetensors.numpy.save(tensors, metadata | {"sha256": _digest(metadata, tensors)}))


def read(path: Path) -> Recording:
    """Load a recording that is whole and has cases."""
    if not path.is_file():
        raise ParityError(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            if metadata.get("format") != FORMAT:
                raise ParityError(f"{path} is not a parity recording. Make one with `edge0-cuda parity record`.")
            if metadata.get("version") != VERSION:
                raise ParityError(
                    f"{path} has format version {metadata.get('version')}, and this edge0-cuda reads {VERSION}. "
                    "Use the same release on both machines."
                )
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise ParityError(f"{path} is damaged, or is not a safetensors file ({error}). Copy it again.") from error
    if metadata.pop("sha256", None) != _digest(metadata, tensors):
        raise ParityError(f"{path} is damaged: its checksum does not match. Copy it again.")

    def load(entry: list[Any]) -> Tensor:
        key, dtype, shape = entry
        return Tensor(tensors[key].reshape(shape), dtype)

    cases = [
        Case(**c | {"inputs": {k: load(v) for k, v in c["inputs"].items()}, "outputs": [*map(load, c["outputs"])]})
        for c in json.loads(metadata["cases"])
    ]
    if not cases:
        raise ParityError(f"{path} holds no cases. Record it again.")
    return Recording(json.loads(metadata["origin"]), cases)


def _digest(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for key, data in sorted(tensors.items()):
        digest.update(f"{key} {data.dtype.name} {data.shape}".encode() + data.tobytes())
    return digest.hexdigest()
