"""GPU time per call, free of the host's pace.

A kernel stalls the stream while the host queues the calls. They then run back to back, between two readings of the
GPU's clock. The figure includes the gap between one launch and the next.
"""

import os

# In a CUDA graph, independent calls would overlap. MLX reads this once.
os.environ["MLX_USE_CUDA_GRAPHS"] = "0"

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import device
from backend_cuda.runtime.launch import Kernel

_CLOCK = """
extern "C" __global__ void KERNEL(long long* now, int stall_us) {
  long long start, time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time)); while (time - start < 1000ll * stall_us);
  *now = time;
}
"""
_REPEATS = 3


def time_mlx(calls: Sequence[Callable[[], Any]]) -> float:
    """Return the mean microseconds of ``calls``, as the median of a few runs."""
    clock = Kernel("clock", _CLOCK, device.target())

    def run(stall_us: int) -> tuple[float, float]:
        # MLX keeps 8-byte arrays in host memory. A larger one, once read, would fault its page back during a run.
        start, end = (clock([], [(1,)], [mx.int64], [us], blocks=(1,), threads=1)[0] for us in (stall_us, 0))
        outputs = [call() for call in calls]
        began = time.perf_counter()
        for arrays in (start, outputs, end):
            mx.async_eval(arrays)
        host_us = 1e6 * (time.perf_counter() - began)
        return (end.tolist()[0] - start.tolist()[0]) / 1000 / len(calls), host_us

    run(0)
    stall_us = min(int(2 * run(0)[1]) + 500, 50_000)
    return median(run(stall_us)[0] for _ in range(_REPEATS))


def time_torch(calls: Sequence[Callable[[], Any]]) -> float:
    """Time PyTorch in the same way."""
    import torch

    def run() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / len(calls)

    run()
    return median(run() for _ in range(_REPEATS))
