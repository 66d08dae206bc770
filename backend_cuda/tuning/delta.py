"""Which kernel runs the gated delta rule, and with how many producers."""

from backend_cuda.runtime.probe import Gpu

MAX_SLOTS = 8
"""Chunks that are prepared at once. Each takes two of the 16 named barriers."""
MIN_SLOTS = 5
"""With fewer, the warps that hold the state mostly wait for the producers."""
MIN_CHUNKED_TOKENS = 9
"""Up to half a chunk, a token at a time is as fast."""


def slots(chunk_bytes: int, gpu: Gpu) -> int:
    return min(gpu.shared_bytes // chunk_bytes, MAX_SLOTS)
