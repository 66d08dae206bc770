"""Trace a model's own code into a graph."""
