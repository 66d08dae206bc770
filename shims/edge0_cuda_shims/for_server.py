"""Spare ``mlx_lm.server`` the work that it does for each request at every token.

It reads each token's log-probability even if the client asks for none. That read waits for the next step, so the host
and the GPU take turns. It also gives each request a sampler of its own, and a batch then samples row by row.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import wraps
from math import nan
from typing import Any
from weakref import WeakValueDictionary

from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


@dataclass
class _Sampler:
    """A request's sampler, which also tells whether the client gets log-probabilities."""

    sample: Function
    reports: bool

    def __call__(self, logprobs: Any) -> Any:
        return self.sample(logprobs)


def _reports(sampler: Any) -> bool:
    """A program that builds on the server may bring samplers of its own."""
    return not isinstance(sampler, _Sampler) or sampler.reports


class _Unread:
    """Stands for log-probabilities of which the server takes one, and drops it."""

    def __getitem__(self, _token: int) -> "_Unread":
        return self

    def item(self) -> float:
        return nan


def _make_sampler(original: Function) -> Function:
    alike = WeakValueDictionary[Any, _Sampler]()

    @wraps(original)
    def make_sampler(args: Any, tokenizer: Any) -> _Sampler:
        sampler = _Sampler(original(args, tokenizer), getattr(args, "logprobs", True) or args.top_logprobs > 0)
        if args.sampling.xtc_probability:  # It tosses one coin for all rows, and depends on the tokenizer.
            return sampler
        return alike.setdefault((astuple(args.sampling), sampler.reports), sampler)

    return make_sampler


def _stream_generate(original: Function) -> Function:
    @wraps(original)
    def stream_generate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for response in original(*args, **kwargs):
            if not _reports(kwargs.get("sampler")):
                response.logprobs = _Unread()
            yield response

    return stream_generate


def _batch_generator(original: Any) -> Any:
    class BatchGenerator(original):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._unreported = WeakValueDictionary[int, _Sampler]()  # Entries go with their samplers.

        def insert_segments(self, *args: Any, **kwargs: Any) -> Any:
            uids = super().insert_segments(*args, **kwargs)
            pairs = zip(uids, kwargs.get("samplers") or (), strict=False)
            self._unreported.update((uid, sampler) for uid, sampler in pairs if not _reports(sampler))
            return uids

        def next(self) -> Any:
            prompts, responses = super().next()
            for response in responses:
                if response.uid in self._unreported:
                    response.logprobs = _Unread()
            return prompts, responses

    return BatchGenerator


PATCHES = [
    Patch("mlx_lm.server", "_make_sampler", _make_sampler),
    Patch("mlx_lm.server", "stream_generate", _stream_generate),
    Patch("mlx_lm.server", "BatchGenerator", _batch_generator),
]
