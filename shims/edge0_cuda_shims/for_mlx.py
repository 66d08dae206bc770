"""What is replaced in MLX."""

from edge0_cuda_shims.patch import Patch, replacement

PATCHES = [
    Patch("mlx.core", "quantized_matmul", replacement("backend_cuda.ops.matmul:quantized_matmul")),
    Patch("mlx.core", "gather_qmm", replacement("backend_cuda.ops.matmul:gather_qmm")),
    Patch("mlx.core", "dequantize", replacement("backend_cuda.ops.dequantize:dequantize")),
    Patch("mlx.core", "compile", replacement("backend_cuda.ops.shapeless:compile")),
]
