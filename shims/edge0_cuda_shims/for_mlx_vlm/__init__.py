"""What is replaced in mlx-vlm's own models, where their Python would keep them from being compiled."""

from edge0_cuda_shims.for_mlx_vlm import gemma4, others, qwen3_5, qwen_vl

PATCHES = [*qwen_vl.PATCHES, *qwen3_5.PATCHES, *gemma4.PATCHES, *others.PATCHES]
