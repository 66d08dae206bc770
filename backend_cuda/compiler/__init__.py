"""Trace a decode step or a prompt, fuse it and replay it. Knows graphs, not model names."""
