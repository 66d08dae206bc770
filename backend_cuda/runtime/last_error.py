"""Let a thread carry on after running out of memory, on MLX before 0.32.4.

CUDA keeps each thread's last error until it is read. Those versions only peek at it, and so raise it again at every
later wait. MLX has its own copy of CUDA's runtime, and does not export the function that reads it.
"""

import ctypes
import mmap
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import backend, versions

_MENDED_IN = (0, 32, 4)
_SECTIONS = struct.Struct("<40xQ12xH")
"""Of an ELF file's header: where the sections' headers are, and their count."""
_SECTION = struct.Struct("<4xI16xQQI20x")
"""Its type, start and size, and the section that holds its names."""
_SYMBOL = struct.Struct("<I4xQ8x")
"""Where its name is, and its address."""
_SYMBOL_TABLE = 2


def clearing(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that evaluates as ``original`` does, and leaves no error behind when it fails."""
    if backend.active != "cuda" or versions.numbers(mx.__version__) >= _MENDED_IN:
        return original

    def evaluate(*args: Any) -> Any:
        try:
            return original(*args)
        except RuntimeError as error:
            if "out of memory" in str(error) and (address := address_in_mlx("cudaGetLastError")):
                ctypes.CFUNCTYPE(ctypes.c_int)(address)()
            raise

    return evaluate


@cache
def address_in_mlx(function: str) -> int | None:
    """Find a function of MLX's library, exported or not."""
    path, name = Path(mx.__file__).with_name("lib") / "libmlx.so", function.encode() + b"\0"
    if not path.exists():  # A build from source may keep it elsewhere.
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        first, count = _SECTIONS.unpack_from(image)
        sections = list(_SECTION.iter_unpack(image[first : first + count * _SECTION.size]))
        for _, start, size, names in (each for each in sections if each[0] == _SYMBOL_TABLE):
            for offset, address in _SYMBOL.iter_unpack(image[start : start + size]):
                if image[(at := sections[names][1] + offset) : at + len(name)] == name:
                    # A library's handle points to where it was loaded.
                    return ctypes.c_size_t.from_address(ctypes.CDLL(str(path))._handle).value + address
    return None
