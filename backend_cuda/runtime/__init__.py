"""Compile, cache and launch kernels. Importing this package loads neither MLX nor CuPy."""
