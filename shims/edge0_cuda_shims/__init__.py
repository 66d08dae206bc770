"""Patch foreign packages as they are imported, and undo it."""

from edge0_cuda_shims.changes import deactivate, patched
from edge0_cuda_shims.hook import activate, start

__all__ = ["activate", "deactivate", "patched", "start"]
