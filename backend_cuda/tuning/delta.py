"""Which kernel runs the gated delta rule, and with how many producers."""

from backend_cuda.runtime.probe import Gpu

MAX_SLOTS = 8
MIN_SLOTS = 5
MIN_CHUNKED_TOKENS = 9
X = {"WGMMA": True, "WGMMA2": False, "ABLATE": 0}
CHUNK = [16]


def slots(chunk_bytes: int, gpu: Gpu) -> int:
    return min(gpu.shared_bytes // chunk_bytes, MAX_SLOTS)
