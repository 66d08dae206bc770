"""How much memory the experts may use, and which tier each layer gets."""

import os
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import psutil

from backend_cuda.experts import cgroups
from backend_cuda.runtime import backend, device, memory

GPU_CAP, HOST_CAP = "EDGE0_VRAM_GB", "EDGE0_HOST_GB"
WORKING_BYTES = 10**9
"""Left on the GPU for the KV cache and for prefill: this or a fifth of it, and a quarter of this at the very least."""
HOST_SPARE_BYTES = 1_500_000_000
"""Left in RAM for CUDA's libraries, the compiler and the tokenizer."""

_UNITS = {"": 1e9, "g": 1e9, "gb": 1e9, "gib": 2**30, "m": 1e6, "mb": 1e6, "mib": 2**20}


class Room(NamedTuple):
    """Bytes that a model about to load may use. If ``shared``, they are the same bytes."""

    gpu: int
    host: int
    shared: bool = False


class Division(NamedTuple):
    """How many of the first layers are resident, and the bytes of the GPU's pool and on the host for the others."""

    resident: int
    pool: int
    host: int


def cap(variable: str) -> int | None:
    """Return the bytes that a variable allows, if it is set."""
    if not (text := os.environ.get(variable, "").strip()):
        return None
    match = re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)\s*([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise refusal(f"{variable} is {text!r}", "give a size such as 8, 8.5, 8GB or 512MB")
    return int(float(match[1]) * _UNITS[match[2]])


def refusal(cause: str, fix: str) -> backend.BackendError:
    return backend.BackendError(str(backend.active), cause, fix)


def measure() -> Room:
    """Return what is free, within the caps. Those count all of the process, so its present use comes off them."""
    host_cap, gpu_cap, gpu = cap(HOST_CAP), cap(GPU_CAP), device.target()
    used, free = psutil.Process().memory_info().rss, int(0.9 * psutil.virtual_memory().available)
    host = min(free, free if host_cap is None else host_cap - used, *cgroups.headroom(used)) - HOST_SPARE_BYTES
    if not gpu:
        return Room(2**62 if gpu_cap is None else gpu_cap, host)
    mx.clear_cache()
    mx.synchronize()
    shared, context = gpu.integrated, 250_000_000 + 4_500_000 * gpu.processors  # With cuBLAS and cuDNN.
    free = host if shared else memory.free_on_gpu() - context // 3
    return Room(free if gpu_cap is None else min(free, gpu_cap - context - mx.get_active_memory()), host, shared)


def divide(room: Room, dense: int, layers: Sequence[int], least: int) -> Division:
    """Place ``layers`` of experts, given in bytes, beside ``dense`` weights. A tier holds at least ``least`` bytes.

    The pool serves every layer, so it is as large as it can be. But what is in it is also on the host, so if the host
    is short, whole layers become resident instead.
    """
    totals, spare = [0, *accumulate(layers)], room.gpu - dense - least * room.shared
    if totals[-1] + WORKING_BYTES <= room.gpu - dense:
        return Division(len(layers), 0, 0)
    if spare < (needed := least + WORKING_BYTES // 4):
        cause = f"the model needs {(room.gpu - spare + needed) / 1e9:.2f} GB of GPU memory ({dense / 1e9:.2f} GB of it"
        cause += f" for weights that cannot stream), and may use {max(room.gpu, 0) / 1e9:.2f} GB"
        raise refusal(cause, f"raise or unset {GPU_CAP}, close other programs, or use a smaller model")
    if not layers:
        return Division(0, 0, 0)
    if (host := least if room.shared else room.host) < least:
        cause = f"streaming needs {(least - room.host) / 1e9:.2f} GB more RAM than this process may use"
        raise refusal(cause, f"raise or unset {HOST_CAP}, raise the job's memory limit, or close other programs")
    spare = max(spare - max(WORKING_BYTES, room.gpu // 5), least)
    for resident, total in enumerate(totals[:-1]):
        if totals[-1] - total <= host and spare - total >= least:
            return Division(resident, spare - total, totals[-1] - total)
    resident = sum(total <= spare for total in totals[1:-1])
    return Division(resident, 0, min(host, totals[-1] - totals[resident]))
