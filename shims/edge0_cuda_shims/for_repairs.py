"""The ops of MLX that are wrong, or fail, on CUDA but not on Metal."""

from pkgutil import resolve_name

from edge0_cuda_shims.patch import Patch


def _repaired(repair: str, names: str, optional: bool = False) -> list[Patch]:
    """``repair`` is the ``module:function`` of ``backend_cuda.repairs`` that wraps each of the named ops."""
    path = f"backend_cuda.repairs.{repair}"
    return [Patch("mlx.core", name, lambda op: resolve_name(path)(op), optional) for name in names.split()]


PATCHES = [
    *_repaired("alignment:getitem", "array.__getitem__"),
    *_repaired("alignment:split", "split array.split"),
    *_repaired("alignment:as_strided", "as_strided"),
    *_repaired("attention:attention", "fast.scaled_dot_product_attention"),
    *_repaired("gather_mm:gather_mm", "gather_mm"),
    *_repaired("hadamard:hadamard_transform", "hadamard_transform"),
    *_repaired("layer_norm:layer_norm", "fast.layer_norm"),
    *_repaired("sorting:sort", "sort argsort"),
    *_repaired("sorting:partition", "partition argpartition"),
    *_repaired("sorting:topk", "topk"),
    *_repaired("sorting:median", "median"),
    *_repaired("transposes:transposing", "transpose permute_dims matrix_transpose swapaxes moveaxis"),
    *_repaired("transposes:transposing", "array.transpose array.swapaxes array.moveaxis"),
    *_repaired("transposes:attribute", "array.T"),
    *_repaired("transposes:attribute", "array.mT", optional=True),
    *_repaired("transposes:product", "matmul addmm array.__matmul__"),
]
