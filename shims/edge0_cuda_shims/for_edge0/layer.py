"""Our experts behind the surface of Edge0's ``StreamingSwitchGLU``."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from edge0_cuda_shims.for_edge0.surface import unknown


class ExpertLayer:
    """Edge0 reads its predictions back to the host only for layers in ``_staged_mode``: those with experts on disk."""

    replaces: type = object
    last_used = ()
    hot_per_layer = 0

    def __init__(
        self,
        shards: Sequence[Any],
        layer_idx: int,
        spec: Any,
        options: Any = None,
        shared_cache: Any = None,
        prefetch_buffer: Any = None,
    ) -> None:
        from backend_cuda.experts.swiglu import open_experts

        self.layer_idx, self.spec, self.num_experts = layer_idx, spec, spec.num_experts
        self._store: Any = open_experts([shard.path for shard in shards], spec.key_template, **asdict(spec.quant))
        if layer_idx not in self._store.layers:
            raise ValueError(
                f"The checkpoint has no experts for layer {layer_idx}. Download it again, with every shard."
            )
        streaming = self._store.streaming(layer_idx)
        self._staged_mode = bool(streaming and not streaming.store.host.is_complete)
        self._staged_replace = False  # Edge0-35B skips its prerouter for any other value.

    def __call__(self, x: Any, indices: Any) -> Any:
        if self._store is None:
            raise RuntimeError("This Edge0 engine is closed. Build a new one.")
        return self._store(self.layer_idx, x, indices)

    def stage_experts(self, experts: Sequence[int]) -> None:
        """Take the prerouter's prediction for the next token."""
        if self._store and (streaming := self._store.streaming(self.layer_idx)):
            streaming.store.expect(streaming.layer, experts)

    def stats(self) -> dict[str, int]:
        is_resident = self._store and not self._store.streaming(self.layer_idx)
        return {"resident_bytes": self._store.nbytes(self.layer_idx) if is_resident else 0, "staged_dropped": 0}

    def close(self) -> None:
        self._store = None

    def _unneeded(self, *hints: Any, **named: Any) -> None:
        """Edge0 says which experts to fetch or let go, and when."""

    load_full_layer = clear_full_layer = _unneeded
    load_hot_layer = clear_hot_layer = materialize_hot = dematerialize_hot = refresh_hot_pins = _unneeded
    stage_from_prefill = swap_staged = wait_staged = sync_actuals = _unneeded
    prefetch = prefetch_all = prefetch_from_prefill = reset = _unneeded

    def __getattr__(self, name: str) -> Any:
        if name in vars(self.replaces) and not name.startswith("__"):
            raise unknown(f"it uses {self.replaces.__name__}.{name}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def layer_class(original: type) -> type:
    """Return the class that stands in for ``original``."""
    return type(ExpertLayer.__name__, (ExpertLayer,), {"replaces": original})
