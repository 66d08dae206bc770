"""Routes around the faults of MLX's CUDA backend, one module for each kind.

A repair takes the function that it wraps, and returns the one to use. It calls that function first, which builds an
unevaluated node and raises MLX's own errors. Repairs are made of MLX's ops, so every transformation still applies.
"""
