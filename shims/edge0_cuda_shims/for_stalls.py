"""Keep MLX's slow compiler off the paths that most programs take."""

from edge0_cuda_shims.patch import Patch

PATCHES: list[Patch] = []
