"""mlx-vlm's ``stream_generate``, and the same language model in mlx-lm."""

from collections.abc import Iterator
from functools import cached_property
from itertools import cycle
from typing import Any

import mlx.core as mx
import numpy as np
from figures import MOST_TOKENS, Figure, milliseconds, rate
from mlx_vlm import prepare_inputs, stream_generate
from PIL import Image

from backend_cuda.synthetic import vlm_configs, vlms

_PROMPT_TOKENS, _FEWEST_LETTERS = 250, 20
_OFFSETS = (-10, 10, *range(-9, 10))
"""What is added to the length of each prompt in turn. The ends come first, which the warm-up therefore covers."""
_PIXELS, _TINY_PIXELS = 448, 64


class Requests:
    """Each request has a new image, if the model takes one, and another length."""

    def __init__(self, name: str, tiny: bool, bits: int = 4) -> None:
        published = vlm_configs.PUBLISHED[name]
        self.published = vlm_configs.tiny(published) if tiny else published
        self.model, self.processor = vlms.build(self.published, bits)
        self.random, self.offsets = np.random.default_rng(0), cycle(_OFFSETS)
        self.pixels, self.tokens = (_TINY_PIXELS, _FEWEST_LETTERS) if tiny else (_PIXELS, _PROMPT_TOKENS)
        alone = prepare_inputs(self.processor, self._images(), prompts=self.published.image + "a")["input_ids"].size
        self.letters = max(self.tokens - alone + 1, _FEWEST_LETTERS)

    def _images(self) -> list[Image.Image] | None:
        pixels = self.random.integers(256, size=(self.pixels, self.pixels, 3), dtype=np.uint8)
        return [Image.fromarray(pixels)] if self.published.image else None

    def _stream(self, letters: int, max_tokens: int) -> Iterator[Any]:
        prompt, images = self.published.image + "".join(self.random.choice(list("abcdefgh "), letters)), self._images()
        return stream_generate(self.model, self.processor, prompt, images, max_tokens=max_tokens, temperature=0.0)

    def first_token(self) -> float:
        """The time includes the processor's work on the image."""
        stream = self._stream(self.letters + next(self.offsets), 2)
        taken = milliseconds(next, stream)
        list(stream)
        return taken

    def decode(self) -> float:
        return rate(self._stream(self.letters, MOST_TOKENS))

    @cached_property
    def _twin(self) -> tuple[Any, Any]:
        from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper

        tokenizer = TokenizerWrapper(getattr(self.processor, "tokenizer", self.processor), BPEStreamingDetokenizer)
        return vlms.in_mlx_lm(self.published, self.model), tokenizer

    def decode_in_mlx_lm(self) -> float:
        """The weights, the tokenizer and the prompt's length are the same."""
        import mlx_lm

        prompt = mx.array(self.random.integers(256, size=self.tokens))
        return rate(mlx_lm.stream_generate(*self._twin, prompt, max_tokens=MOST_TOKENS))


def with_an_image(tiny: bool, name: str) -> Iterator[Figure]:
    requests = Requests(name, tiny)
    yield Figure("first token", "ms", requests.first_token)
    yield Figure("decode", "tok/s", requests.decode, warm_ups=1, op_by_op=name == "qwen3-vl-2b")
    yield Figure("decode", "tok/s", requests.decode_in_mlx_lm, warm_ups=1, column="mlx-lm")


def text_only(tiny: bool, name: str) -> Iterator[Figure]:
    for bits, label in ((4, "decode, 4-bit"), (16, "decode, bfloat16")):
        requests = Requests(name, tiny, bits)
        yield Figure(label, "tok/s", requests.decode, warm_ups=1, op_by_op=True)
        yield Figure(label, "tok/s", requests.decode_in_mlx_lm, warm_ups=1, column="mlx-lm")
