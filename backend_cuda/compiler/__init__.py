"""Trace a decode step, fuse it and replay it. Knows graphs, not model names."""
