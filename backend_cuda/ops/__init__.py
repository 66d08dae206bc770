"""Replacements for MLX ops, each with a reference definition and a planner."""
