"""What is replaced in MLX."""

from edge0_cuda_shims.patch import Patch, replacement

PATCHES = [
    Patch("mlx.core", "quantized_matmul", replacement("backend_cuda.ops.matmul:quantized_matmul")),
    Patch("mlx.core", "gather_qmm", replacement("backend_cuda.ops.matmul:gather_qmm")),
    Patch("mlx.core", "dequantize", replacement("backend_cuda.ops.dequantize:dequantize")),
    Patch("mlx.core", "quantize", replacement("backend_cuda.ops.quantize:quantize")),
    Patch("mlx.core", "array.__getitem__", replacement("backend_cuda.ops.indexing:getitem")),
    Patch("mlx.core", "take_along_axis", replacement("backend_cuda.ops.indexing:take_along_axis")),
    Patch("mlx.core", "fast.rope", replacement("backend_cuda.ops.rope:rope")),
    Patch("mlx.core", "compile", replacement("backend_cuda.ops.shapeless:compile")),
]
