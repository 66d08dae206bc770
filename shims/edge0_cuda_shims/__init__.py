"""Patch foreign packages as they are imported, and undo it. No arithmetic lives here."""

from edge0_cuda_shims.hook import activate, deactivate, patched, start

__all__ = ["activate", "deactivate", "patched", "start"]
