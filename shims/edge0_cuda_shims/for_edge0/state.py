"""What Edge0's prerouter keeps between tokens, lifted out of its objects so that a step can take and return it."""

from ast import literal_eval
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from edge0_cuda_shims.for_edge0.surface import unknown

Attribute = tuple[Any, str]
Packed = tuple[str, list[mx.array]]
"""A layout, and one stack for each shape and dtype. Hundreds of small arrays would cost more than the step."""

ATTRIBUTES = (
    *("pg_cache", "cur_step", "prev_topk_oh", "last_topk", "m_in_cache"),
    *("pred_inds", "pred_scores", "oh", "oh_prev", "logits", "logits_prev", "prerouter_m_in", "prerouter_oh"),
)
"""Every attribute that a step writes."""


class State:
    """``carried`` is what the next step reads. ``features`` is what only a later prefill reads."""

    def __init__(self, engine: Any) -> None:
        spec, self._stager = engine.cfg.moe_spec, engine._pg_stager
        owners = self._stager.state.owners if self._stager else ()

        def on(find: Any, layers: Iterable[int], *names: str) -> list[Attribute]:
            return [(find(engine.model, layer), name) for name in names for layer in layers]

        if engine.name == "edge0-8b":
            shared, layers = [(self._stager, "pg_cache")], engine._all_stream_layers
            own, self.unsettled_steps = on(spec.block_of, owners, "prev_topk_oh"), 1
            self.features = on(spec.block_of, owners, "last_topk") + on(spec.layer_of, owners, "m_in_cache")
            self._on_modules = own + on(spec.block_of, layers, "last_topk") + on(spec.layer_of, layers, "m_in_cache")
        elif engine.name == "edge0-35b":
            shared, own = [(engine._pg_state, name) for name in ("pred_inds", "pred_scores", "oh_prev")], []
            self.features = self._on_modules = on(spec.block_of, owners, "prerouter_m_in", "prerouter_oh")
            self.unsettled_steps = 2  # The first has no prediction, and the second widens the caches to float32.
        else:
            raise unknown(f"it has a tier named {engine.name}")
        self.carried = shared + own if self._stager else []

    def take(self, *groups: Sequence[Attribute]) -> list[Packed]:
        """Return each group, and leave Edge0 with no array of this step."""
        packed = [_pack([getattr(holder, name, None) for holder, name in places]) for places in groups]
        for module, name in self._on_modules:
            setattr(module, name, None)
        if self._stager:
            self._stager.state.reset()
            if hasattr(self._stager, "pg_cache"):
                self._stager.pg_cache = {}
        return packed


def put(places: Sequence[Attribute], packed: Packed) -> None:
    """Give a group back to Edge0."""
    layout, stacks = packed

    def unstack(leaf: str | None) -> mx.array | None:
        if leaf is None:
            return None
        stack, row = map(int, leaf.split())
        return stacks[stack][row : row + 1].squeeze(0)  # For [row], MLX would compile a gather.

    for (holder, name), value in zip(places, tree_map(unstack, literal_eval(layout)), strict=True):
        setattr(holder, name, value)


def _pack(values: list[Any]) -> Packed:
    groups: dict[tuple[Any, ...], list[mx.array]] = {}

    def stack(leaf: mx.array | None) -> str | None:
        if leaf is None:
            return None
        group = groups.setdefault(key := (leaf.shape, leaf.dtype), [])
        group.append(leaf)
        return f"{list(groups).index(key)} {len(group) - 1}"

    return repr(tree_map(stack, values)), [mx.stack(group) for group in groups.values()]
