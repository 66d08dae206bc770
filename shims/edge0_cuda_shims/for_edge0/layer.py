"""Our experts behind the surface of Edge0's ``StreamingSwitchGLU``."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from edge0_cuda_shims.for_edge0.surface import unknown


class ExpertLayer:
    """Every expert is at hand, so nothing is staged, and Edge0 then reads no route back to the host."""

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
        from backend_cuda.experts.resident import open_experts, require_room

        require_room(sum(entry["size"] for shard in shards for entry in shard.entries.values()))
        files = {name: shard.path for shard in shards for name in shard.entries}
        self.layer_idx, self.spec, self.num_experts = layer_idx, spec, spec.num_experts
        self._staged_mode = False
        self._staged_replace = False  # Edge0-35B skips its prerouter for any other value.
        self._store: Any = open_experts(files, spec.key_template.format(layer=layer_idx), **asdict(spec.quant))

    def __call__(self, x: Any, indices: Any) -> Any:
        if self._store is None:
            raise RuntimeError("This Edge0 engine is closed. Build a new one.")
        return self._store(x, indices)

    def stats(self) -> dict[str, int]:
        return {"resident_bytes": self._store.nbytes if self._store else 0, "staged_dropped": 0}

    def close(self) -> None:
        self._store = None

    def _already_resident(self, *hints: Any, **named: Any) -> None:
        """Edge0 says which experts to fetch or let go, and when."""

    load_full_layer = clear_full_layer = _already_resident
    load_hot_layer = clear_hot_layer = materialize_hot = dematerialize_hot = refresh_hot_pins = _already_resident
    stage_experts = stage_from_prefill = swap_staged = wait_staged = sync_actuals = _already_resident
    prefetch = prefetch_all = prefetch_from_prefill = reset = _already_resident

    def __getattr__(self, name: str) -> Any:
        if name in vars(self.replaces) and not name.startswith("__"):
            raise unknown(f"it uses {self.replaces.__name__}.{name}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def layer_class(original: type) -> type:
    """Return the class that stands in for ``original``."""
    return type(ExpertLayer.__name__, (ExpertLayer,), {"replaces": original})
