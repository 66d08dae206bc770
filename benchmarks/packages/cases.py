"""The cases, with those that take longest to warm up first."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    module: str
    function: str
    """It takes whether to be tiny, and then ``arguments``, and yields figures."""
    arguments: tuple[Any, ...]
    gigabytes: float
    """The GPU memory to set aside for each side's process."""
    may_need_torch: bool = False
    """Some versions of transformers have no image processor for it without torchvision."""


CASES = {
    "qwen3.5-35b-a3b": Case("vision", "with_an_image", ("qwen3.5-35b-a3b",), 23),
    "qwen3.5-4b": Case("vision", "with_an_image", ("qwen3.5-4b",), 5),
    "qwen3-vl-2b": Case("vision", "with_an_image", ("qwen3-vl-2b",), 4),
    "gemma4-e2b": Case("vision", "with_an_image", ("gemma4-e2b",), 6),
    "whisper-small": Case("speech", "whisper", (), 2.5),
    "qwen3-asr-1.7b": Case("speech", "qwen3_asr", (), 4),
    "flux-schnell": Case("diffusion", "flux", (), 22),
    "llama-1b": Case("hand_written", "llama", (), 5),
    "bert": Case("embeddings", "bert", (), 4),
    "smolvlm-256m": Case("vision", "with_an_image", ("smolvlm-256m",), 2, may_need_torch=True),
    "smollm2-135m": Case("vision", "text_only", ("smollm2-135m",), 1.5),
    "small-networks": Case("hand_written", "small_networks", (), 1.5),
}
