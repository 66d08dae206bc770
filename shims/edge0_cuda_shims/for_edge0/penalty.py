"""A repetition penalty whose cost per token does not grow with the history."""

from collections.abc import Iterable

import mlx.core as mx


class Penalty:
    """Keeps the tokens seen so far as a mask on the device. A history that only grew adds its new tokens to it."""

    def __init__(self) -> None:
        self._history: list[int] = []
        self._seen: mx.array | None = None

    def __call__(self, logits: mx.array, history: Iterable[int], penalty: float) -> mx.array:
        """Return float32 ``logits`` [vocabulary], with those of the tokens in ``history`` moved down."""
        history, known, seen = list(history), len(self._history), self._seen
        if seen is None or seen.shape != logits.shape or history[:known] != self._history:
            known, seen = 0, mx.zeros(logits.shape, mx.bool_)
        if fresh := history[known:]:
            seen[mx.array(list(map(int, fresh)))] = True
        self._history, self._seen = history, seen
        logits = logits.astype(mx.float32)
        return mx.where(seen, mx.where(logits > 0, logits / penalty, logits * penalty), logits)
