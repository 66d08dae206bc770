"""Compile a model's kernels ahead of time, into a cache that can be copied to identical devices."""

import argparse
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import backend_cuda
from backend_cuda.cli import CommandError, checks, demo, select_backend
from backend_cuda.cli.errors import blaming
from backend_cuda.runtime import cache
from backend_cuda.runtime.mlx_jit import background

_CHUNK = 2048
"""mlx-lm and Edge0 cut a prompt into pieces of at most this many tokens."""
_SHORT, _RUN = 64, 16
"""Op by op, each length up to ``_SHORT`` may have its own kernels. Past that, ``_RUN`` lengths share them."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hugging Face name")
    parser.add_argument(
        "--context", type=int, default=4096, help="most tokens in a prompt and its answer (default: %(default)s)"
    )
    user = parser.add_mutually_exclusive_group()
    user.add_argument(
        "--batch", type=int, default=0, metavar="N", help="also prepare mlx_lm.server for up to N requests at once"
    )
    user.add_argument("--edge0", action="store_true", help="prepare Edge0's engine, rather than mlx-lm")


def run(args: argparse.Namespace) -> None:
    if args.context < 1 or args.batch < 0:
        raise CommandError("--context must be at least 1, and --batch at least 0")
    if select_backend() != "cuda":
        raise CommandError("warm compiles kernels, so it needs EDGE0_BACKEND=cuda")
    if not cache.private_folder(cache.KERNELS):
        raise CommandError(f"cannot use the cache in {cache.root()}")
    model = _engine(args.model) if args.edge0 else demo.load(args.model, quantize=False)[0]
    print("Compiling, which can take minutes...", flush=True)
    if args.edge0:
        fill_for_edge0(model, args.context)
    else:
        fill(model, args.context, args.batch)
    background.compiler.finish()
    size = sum(path.stat().st_size for path in cache.root().rglob("*") if path.is_file())
    compiled = backend_cuda.stats()["cache"].get("compiles", 0)
    print(f"Compiled {compiled} kernels. The cache takes {size / 1e6:.1f} MB in {cache.root()}")


def _engine(folder: str) -> Any:
    if not find_spec("edge0"):
        raise CommandError("--edge0 needs Edge0's package. See docs/edge0.md")
    from edge0 import AutoEngine

    with blaming(f"load the model {folder!r}", OSError):
        return AutoEngine.from_pretrained(str(checks.path(folder).resolve(strict=True)))


def _doublings(context: int) -> list[int]:
    return [1 << i for i in range((context - 1).bit_length())]


def _buckets(context: int) -> list[int]:
    """Return the longest prompt of each bucket. A compiled prompt's kernels depend on nothing else of its length."""
    from backend_cuda.compiler.prompt.runner import bucket

    return sorted({bucket(length) for length in range(1, min(context, _CHUNK) + 1)})


def _sampled_lengths(context: int) -> list[int]:
    longest = min(context, _CHUNK)
    return [*range(1, min(longest, _SHORT) + 1), *range(_SHORT + _RUN, longest + _RUN, _RUN)]


def _op_by_op() -> AbstractContextManager[Any]:
    """A process checks its first prompt of each kind against a run op by op, and a batch's prompts always run so."""
    from unittest import mock

    return mock.patch.dict(os.environ, EDGE0_STEP="0")


def fill_for_edge0(engine: Any, context: int) -> None:
    """Meet every kind of prompt and step, through Edge0's own engine and sampler."""

    def answer(length: int) -> None:
        engine.reset()
        engine.generate([0] * length, replace(engine.cfg.gen, eos_ids=(), max_new_tokens=4))

    with _op_by_op():
        for length in _sampled_lengths(context):
            engine.reset()
            engine.prefill([0] * length)
    for length in (1, *_buckets(context), *(each + 2 for each in _doublings(context))):
        answer(length)


def fill(model: Any, context: int, batch: int) -> None:
    """Meet every kind of prompt, size of KV cache and batch size, through mlx-lm's own code."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache

    def answer(length: int, cache: Any = None) -> None:
        """mlx-lm reads ``length`` tokens as a prompt, and takes the last one for a step."""
        list(generate_step(mx.zeros(length + 1, mx.int32), model, max_tokens=3, prompt_cache=cache))

    with _op_by_op():
        for length in _sampled_lengths(context):  # Our kernels compile as a graph is built, so none need run.
            model(mx.zeros((1, length), mx.int32), cache=make_prompt_cache(model))
    for mode in (_op_by_op(), nullcontext()):
        with mode:
            for length in (0, 1, *_buckets(context)):
                cache = make_prompt_cache(model)
                answer(length, cache)
                answer(length, cache)  # A follow-up turn.
    for length in _doublings(context):  # A long context splits its attention, and a latent cache sizes its step.
        answer(length + 1)
    _fill_sampler(model)
    _fill_batches(model, context, batch)


def _fill_sampler(model: Any) -> None:
    """Use every filter and penalty. Their kernels serve all values of the settings."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    sampler = make_sampler(1.0, top_p=0.5, min_p=0.5, top_k=2, xtc_probability=0.5, xtc_special_tokens=[0])
    processors = make_logits_processors({0: 1.0}, 2.0, presence_penalty=1.0, frequency_penalty=1.0)
    list(generate_step(mx.zeros(2, mx.int32), model, max_tokens=3, sampler=sampler, logits_processors=processors))


def _fill_batches(model: Any, context: int, batch: int) -> None:
    from mlx_lm.generate import BatchGenerator

    from backend_cuda.kv import positions

    sizes = sorted({min(positions.rounded_up(size), batch) for size in range(1, batch + 1)})
    for length in (2, *(each for each in _doublings(context) if each >= positions.SMALLEST_CAPACITY)):
        for size in sizes:
            generator = BatchGenerator(model)
            answers = [3 + i for i in range(size)]  # They leave the batch one by one.
            generator.insert([[0] * (length + i) for i in range(size)], answers)
            while generator.next_generated():
                pass
            generator.close()
