"""How Whisper chooses a token. As plain ops, that takes the host longer than the whole decoder does."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from backend_cuda.runtime import device
from backend_cuda.runtime.launch import kernel
from backend_cuda.runtime.probe import Gpu
from backend_cuda.runtime.tracing import transforming

_ROW_THREADS, _APPEND_THREADS = 1024, 256
_NO_TOKEN = -1


def target(logits: mx.array, tokens: mx.array) -> Gpu | None:
    """Return the GPU, if the kernels take these logits, which follow these tokens."""
    is_typed = logits.dtype == mx.float32 and tokens.dtype in (mx.int32, mx.int64)
    is_shaped = logits.ndim == tokens.ndim == 2 and len(logits) == len(tokens) and logits.size and tokens.size
    return device.target() if is_typed and is_shaped and not transforming() else None


def apply_timestamp_rules(rules: Any, logits: mx.array, tokens: mx.array, gpu: Gpu) -> mx.array:
    """Do what an ``ApplyTimestampRules`` does, without reading the tokens on the host."""
    (sequences, vocabulary), length, tokenizer = logits.shape, tokens.shape[1], rules.tokenizer
    no_timestamps = _NO_TOKEN if tokenizer.no_timestamps is None else tokenizer.no_timestamps
    last_initial = rules.max_initial_timestamp_index
    initial_timestamps = vocabulary if last_initial is None else min(last_initial + 1, vocabulary)
    marks = tokenizer.eot, no_timestamps, tokenizer.timestamp_begin, initial_timestamps
    return kernel("whisper/timestamp_rules", gpu, TOKEN=tokens.dtype, THREADS=_ROW_THREADS)(
        [logits, tokens],
        [logits.shape],
        [logits.dtype],
        [vocabulary, length, length - rules.sample_begin, *marks],
        blocks=(sequences,),
        threads=_ROW_THREADS,
    )[0]


def update(
    decoder: Any, tokens: mx.array, logits: mx.array, sum_logprobs: mx.array, draw: Callable[..., mx.array], gpu: Gpu
) -> tuple[mx.array, mx.array, mx.array]:
    """Do what a ``GreedyDecoder`` does, which includes adding to ``sum_logprobs`` in place."""
    (sequences, vocabulary), length = logits.shape, tokens.shape[1]
    chosen = draw(logits, decoder.temperature) if decoder.temperature else logits.argmax(axis=-1)
    longer, gains, have_all_ended = kernel("whisper/append_tokens", gpu, TOKEN=tokens.dtype, THREADS=_APPEND_THREADS)(
        [logits, mx.logsumexp(logits, axis=-1), chosen, tokens],
        [(sequences, length + 1), (sequences,), ()],
        [mx.int64, mx.float32, mx.bool_],
        [sequences, vocabulary, length, decoder.eot],
        blocks=(1,),
        threads=_APPEND_THREADS,
    )
    sum_logprobs += gains
    return longer, have_all_ended, sum_logprobs
