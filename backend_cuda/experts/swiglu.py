"""Layers of SwiGLU experts, straight from a checkpoint's stacked tensors."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn

from backend_cuda.experts import placement, streamed
from backend_cuda.experts.files import CheckpointError, Shard
from backend_cuda.experts.store import Projection

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PARTS = ("weight", "scales", "biases")
_MAX_LAYERS = 1024
_ADAPTER_BYTES = 0.01  # Of the experts': what is loaded beside the checkpoint.


class Experts:
    """Every layer's tensors ``<prefix>.<projection>.<part>``, where ``prefix`` has the field ``layer``."""

    def __init__(self, shards: Sequence[Shard], prefix: str, packing: Mapping[str, Any]) -> None:
        spans = {name: span for shard in shards for name, span in shard.tensors.items()}
        lazy = {name: array for shard in shards for name, array in mx.load(shard.path).items()}
        stems = {name.rsplit(".", 2)[0] for name in spans}
        try:
            self.layers = {
                i: [[lazy[f"{stem}.{projection}.{part}"] for part in _PARTS] for projection in _PROJECTIONS]
                for i in range(_MAX_LAYERS)
                if (stem := prefix.format(layer=i)) in stems
            }
        except KeyError as error:
            raise CheckpointError(
                f"The checkpoint has no tensor {error}. Download it again, with every shard."
            ) from None
        self._packing, layers = packing, list(self.layers.values())
        stored = {id(array): spans[name] for name, array in lazy.items()}
        routed = sum(map(self.nbytes, self.layers))
        dense = sum(span.size for span in spans.values()) - int(routed * (1 - _ADAPTER_BYTES))
        placement.place(layers, dense, lambda array: stored[id(array)].split(len(array)))
        streamed.eval(layers)

    def __call__(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        """Map x [..., H] and indices [..., K] to each expert's unweighted output, [..., K, H].

        The rows are not sorted here: for a long prompt, ``gather_qmm`` groups them by expert itself.
        """
        gate, up, down = self.layers[layer]

        def project(packed: Sequence[mx.array], rows: mx.array) -> mx.array:
            return mx.gather_qmm(rows, *packed, rhs_indices=indices, **self._packing)

        x = mx.expand_dims(x, (-2, -3))
        return project(down, nn.silu(project(gate, x)) * project(up, x)).squeeze(-2)

    def nbytes(self, layer: int) -> int:
        return sum(array.nbytes for packed in self.layers[layer] for array in packed)

    def streaming(self, layer: int) -> Projection | None:
        return streamed.find(*self.layers[layer][0])


_loaded: WeakValueDictionary[tuple[Any, ...], Experts] = WeakValueDictionary()


def open_experts(paths: Sequence[str], prefix: str, **packing: Any) -> Experts:
    """Return the experts in the safetensors files. Models that are open at once share one copy."""
    shards = list(map(Shard, paths))
    key = (*(shard.version for shard in shards), prefix, *packing.items(), repr(mx.default_device()))
    if (experts := _loaded.get(key)) is None:
        experts = _loaded[key] = Experts(shards, prefix, packing)
    return experts
