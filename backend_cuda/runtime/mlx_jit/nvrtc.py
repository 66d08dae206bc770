"""Make MLX's own JIT quick, by standing between it and NVRTC.

MLX compiles a module for each function that ``mx.compile`` fuses, and for each kind of indexing. That takes seconds,
because it parses libcu++ and builds dozens of variants of the kernel. We compile the same source with small headers
and few variants. MLX stores and loads the result as its own, so no launch passes through Python.
"""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_void_p
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from backend_cuda.runtime import jit
from backend_cuda.runtime.counters import count
from backend_cuda.runtime.mlx_jit import callbacks, variants
from backend_cuda.runtime.progress import waiting

_STRINGS = POINTER(c_char_p)
PARAMETERS: dict[str, Sequence[Any]] = {
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, _STRINGS, _STRINGS),
    "nvrtcAddNameExpression": (c_void_p, c_char_p),
    "nvrtcCompileProgram": (c_void_p, c_int, _STRINGS),
    "nvrtcGetLoweredName": (c_void_p, c_char_p, _STRINGS),
    "nvrtcGetCUBINSize": (c_void_p, POINTER(ctypes.c_size_t)),
    "nvrtcGetCUBIN": (c_void_p, c_void_p),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
}
_SUCCESS, _INTERNAL_ERROR = 0, 11
_SLOW_HEADERS = (
    *(f"cuda/std/{name}" for name in ("array", "cmath", "complex", "limits", "tuple", "type_traits")),
    *("cuda/atomic", "cooperative_groups.h"),
)
_BYTES = "latin-1"  # Any bytes survive a round trip.


@dataclass
class _Module:
    """What MLX has asked NVRTC for. Once ``quick`` is set, that program answers in place of MLX's."""

    source: str = ""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    quick: c_void_p = field(default_factory=c_void_p)


class Nvrtc:
    """NVRTC's functions, as MLX gets them. It holds a lock while it compiles, so there is one module at a time."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._real, self._module = library, _Module()
        for name, parameters in PARAMETERS.items():
            getattr(library, name).argtypes = parameters

    def nvrtcCreateProgram(self, program: Any, source: bytes, name: bytes, size: int, texts: Any, paths: Any) -> Any:
        self._module = _Module(source.decode(_BYTES), dict(zip(paths[:size], texts[:size], strict=True)))
        return self._real.nvrtcCreateProgram(program, source, name, size, texts, paths)

    def nvrtcAddNameExpression(self, program: int, name: bytes) -> Any:
        self._module.kernels[name.decode(_BYTES)] = name.decode(_BYTES)
        return self._real.nvrtcAddNameExpression(program, name)

    def nvrtcCompileProgram(self, program: int, size: int, options: Any) -> Any:
        with waiting("compiling MLX's kernels"):
            is_done = self._compile_quickly(options[:size])
            count("mlx_jit", "quick" if is_done else "stock")
            return _SUCCESS if is_done else self._real.nvrtcCompileProgram(program, size, options)

    def nvrtcGetLoweredName(self, program: int, name: bytes, lowered: Any) -> Any:
        kernel = self._module.kernels[name.decode(_BYTES)].encode(_BYTES)
        return self._real.nvrtcGetLoweredName(self._module.quick or program, kernel, lowered)

    def nvrtcGetCUBINSize(self, program: int, size: Any) -> Any:
        return self._real.nvrtcGetCUBINSize(self._module.quick or program, size)

    def nvrtcGetCUBIN(self, program: int, code: int) -> Any:
        return self._real.nvrtcGetCUBIN(self._module.quick or program, code)

    def nvrtcDestroyProgram(self, program: Any) -> Any:
        if self._module.quick:
            self._real.nvrtcDestroyProgram(self._module.quick)
        self._module = _Module()
        return self._real.nvrtcDestroyProgram(program)

    def _compile_quickly(self, options: list[bytes]) -> bool:
        """Say whether it worked. It does not if the source needs more than our headers have."""
        module, program = self._module, c_void_p()
        wants_cubin = any(option.startswith(b"--gpu-architecture=sm_") for option in options)
        if not (wants_cubin and (merged := variants.merge(module.source, list(module.kernels)))):
            return False
        source, kernels = merged
        headers = module.headers | _small_headers()
        texts, paths = _strings(list(headers.values())), _strings(list(headers))
        if self._real.nvrtcCreateProgram(program, source.encode(_BYTES), b"quick.cu", len(headers), texts, paths):
            return False
        for kernel in dict.fromkeys(kernels.values()):
            self._real.nvrtcAddNameExpression(program, kernel.encode(_BYTES))
        if self._real.nvrtcCompileProgram(program, len(options), _strings(options)):
            self._real.nvrtcDestroyProgram(program)
            return False
        module.quick, module.kernels = program, kernels
        return True


def _strings(values: Sequence[bytes]) -> Any:
    return (c_char_p * len(values))(*values)


@cache
def _small_headers() -> dict[bytes, bytes]:
    text = jit.expand('#pragma once\n#include "mlx/standard.cuh"\n#include "mlx/axes.cuh"')
    return {b"small.h": text.encode(), **{name.encode(): b'#include "small.h"' for name in _SLOW_HEADERS}}


def functions(library: ctypes.CDLL) -> dict[str, Any]:
    """Return the C functions that stand for those of NVRTC, which ``library`` is or loads."""
    nvrtc, server = Nvrtc(library), callbacks.Server(_INTERNAL_ERROR)
    return {name: server.callback(getattr(nvrtc, name), parameters) for name, parameters in PARAMETERS.items()}
