"""The ops of MLX that are wrong, or fail, on CUDA but not on Metal."""

from pkgutil import resolve_name

from edge0_cuda_shims.patch import Patch


def _repaired(repair: str, names: str, optional: bool = False) -> list[Patch]:
    """``repair`` is the ``module:function`` of ``backend_cuda.repairs`` that wraps each of the named ops."""
    path = f"backend_cuda.repairs.{repair}"
    return [Patch("mlx.core", name, lambda op: resolve_name(path)(op), optional) for name in names.split()]


PATCHES = [
    *_repaired("attention:attention", "fast.scaled_dot_product_attention"),
    *_repaired("axes:reduction", "argmax argmin array.argmax array.argmin"),
    *_repaired("axes:take", "take"),
    *_repaired("axes:take_along_axis", "take_along_axis"),
    *_repaired("axes:put_along_axis", "put_along_axis"),
    *_repaired("convolution:forward", "conv1d conv2d conv3d"),
    *_repaired("convolution:transposed", "conv_transpose1d conv_transpose2d conv_transpose3d"),
    *_repaired("convolution:general", "conv_general"),
    *_repaired("gather_mm:gather_mm", "gather_mm"),
    *_repaired("groups:forward", "conv1d conv2d"),
    *_repaired("groups:transposed", "conv_transpose1d conv_transpose2d"),
    *_repaired("groups:general", "conv_general"),
    *_repaired("hadamard:hadamard_transform", "hadamard_transform"),
    *_repaired("layer_norm:layer_norm", "fast.layer_norm"),
    *_repaired("offsets:getitem", "array.__getitem__"),
    *_repaired("offsets:split", "split array.split"),
    *_repaired("offsets:flip", "flip"),
    *_repaired("offsets:as_strided", "as_strided"),
    *_repaired("offsets:slice_at", "slice"),
    *_repaired("offsets:slice_update", "slice_update"),
    *_repaired("products:matmul", "matmul array.__matmul__"),
    *_repaired("products:addmm", "addmm"),
    *_repaired("rope:rope", "fast.rope"),
    *_repaired("scans:scan", "cumsum cumulative_sum cummax cummin logcumsumexp"),
    *_repaired("scans:scan", "array.cumsum array.cummax array.cummin array.logcumsumexp"),
    *_repaired("scans:cumprod", "cumprod cumulative_prod array.cumprod"),
    *_repaired("scans:prod", "prod array.prod"),
    *_repaired("scans:setitem", "array.__setitem__"),
    *_repaired("sorting:vmap", "vmap"),
    *_repaired("sorting:sort", "sort argsort"),
    *_repaired("sorting:partition", "partition argpartition"),
    *_repaired("sorting:topk", "topk"),
    *_repaired("sorting:median", "median"),
    *_repaired("transposes:transposing", "transpose permute_dims matrix_transpose swapaxes moveaxis"),
    *_repaired("transposes:transposing", "array.transpose array.swapaxes array.moveaxis"),
    *_repaired("transposes:attribute", "array.T"),
    *_repaired("transposes:attribute", "array.mT", optional=True),
]
