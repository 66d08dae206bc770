"""Run ``mx.fast.metal_kernel`` on CUDA, by compiling Metal source against ``kernels/metal/``."""
