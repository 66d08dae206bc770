"""MLX's own versions of the functions that the shims replace. Imported before any patch is applied."""

import mlx.core as mx

attention = mx.fast.scaled_dot_product_attention
compile = mx.compile
conv1d = mx.conv1d
dequantize = mx.dequantize
eval = mx.eval
export_function = mx.export_function
gather_qmm = mx.gather_qmm
gather_qqmm = mx.gather_qqmm
qqmm = mx.qqmm
quantize = mx.quantize
quantized_matmul = mx.quantized_matmul
getitem = mx.array.__getitem__
setitem = mx.array.__setitem__
rope = mx.fast.rope
take_along_axis = mx.take_along_axis
