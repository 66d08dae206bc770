"""What is replaced in mlx-vlm's own models."""

from edge0_cuda_shims.patch import Patch

PATCHES: list[Patch] = []
