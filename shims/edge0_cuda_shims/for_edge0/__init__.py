"""What is replaced in Edge0 (its tag ``pre-edge0-infer``)."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from edge0_cuda_shims.for_edge0 import selector
from edge0_cuda_shims.for_edge0.layer import layer_class
from edge0_cuda_shims.for_edge0.surface import CheckedPatch

Function = Callable[..., Any]


def _load_installed(original: Function) -> Function:
    """Load the weights at once: a lazy array fails on any thread but its own."""
    import mlx.core as mx

    @wraps(original)
    def load_installed(model_dir: str, cfg: Any) -> Any:
        model, *rest = original(model_dir, cfg)
        mx.eval(model.parameters())
        return model, *rest

    return load_installed


def _never_waiting(core: Any) -> Any:
    """An engine's only use of ``core.eval`` is on its logits, which a trace cannot do. ``_forward`` takes that over."""

    class Core:
        __wrapped__ = core

        def __getattr__(self, name: str) -> Any:
            return getattr(core, name)

        def eval(self, *arrays: Any) -> None: ...

    return Core()


def _forward(original: Function) -> Function:
    from edge0_cuda_shims.for_edge0.decoder import ATTRIBUTE, Decoder

    @wraps(original)
    def forward(self: Any, ids: Any, intra_stage: bool = True) -> Any:
        if ATTRIBUTE not in vars(self):
            setattr(self, ATTRIBUTE, Decoder(self, original))
        decoder = getattr(self, ATTRIBUTE)
        if len(ids) == 1 and not self._prefill_active:
            return decoder(ids[0])
        return decoder.prefill(ids, intra_stage)

    return forward


def _layers(original: Function) -> Function:
    from edge0_cuda_shims.for_edge0.prefill import call_layers

    @wraps(original)
    def __call__(self: Any, inputs: Any, cache: Any = None, input_embeddings: Any = None, **options: Any) -> Any:
        return call_layers(original, self, inputs, {"cache": cache, "input_embeddings": input_embeddings, **options})

    return __call__


def _after_hand_back(original: Function) -> Function:
    from edge0_cuda_shims.for_edge0.decoder import ATTRIBUTE

    @wraps(original)
    def method(self: Any) -> Any:
        if decoder := vars(self).get(ATTRIBUTE):
            decoder.hand_back()
        return original(self)

    return method


def _close(original: Function) -> Function:
    """The compiled step holds the experts too."""
    from edge0_cuda_shims.for_edge0.decoder import ATTRIBUTE

    @wraps(original)
    def close(self: Any) -> None:
        vars(self).pop(ATTRIBUTE, None)
        original(self)

    return close


def _stacked_weights(original: Function) -> Function:
    """Edge0 keeps its heads as transposed views. Shown the transposition, a trace reads them in their stored order."""
    import mlx.core as mx

    @wraps(original)
    def stacked_weights(self: Any, metas: Any) -> Any:
        if (views := original(self, metas)) is None:
            return None
        mx.eval(stored := [view.swapaxes(1, 2) for view in views])
        return tuple(each.swapaxes(1, 2) for each in stored)

    return stacked_weights


def _cap_mlx_cache(original: Function) -> Any:
    """Edge0's default of 256 MB spares a Mac's page cache. On a GPU, it sends most buffers back to the driver."""
    import mlx.core as mx

    from backend_cuda.runtime import device

    def cap_mlx_cache() -> None:
        if device.target() and "MLX_CACHE_LIMIT_MB" not in os.environ:
            mx.set_cache_limit(mx.device_info()["total_memory"] // 16)
        else:
            original()

    return staticmethod(cap_mlx_cache)


def _sample(original: Function) -> Function:
    """Edge0 sorts and uploads the whole history for every token. The rest of its sampler stays."""
    from edge0_cuda_shims.for_edge0.penalty import Penalty

    class PerThread(threading.local, Penalty): ...

    penalize = PerThread()

    @wraps(original)
    def sample(logits: Any, *, repetition_penalty: float = 1.0, history: Any = (), **settings: Any) -> Any:
        if repetition_penalty != 1.0 and history:
            logits = penalize(logits, history, repetition_penalty)
        return original(logits, **settings)

    return sample


def _chat(original: Function) -> Function:
    """Generate on one lasting thread. MLX gives each new one its own stream, CUDA graphs and compiled functions."""
    from concurrent.futures import ThreadPoolExecutor

    worker = ThreadPoolExecutor(1, thread_name_prefix="edge0-generate")

    @wraps(original)
    def chat(self: Any, req: Any, on_token: Function | None = None) -> Any:
        return worker.submit(original, self, req, on_token).result()

    return chat


def _engine(module: str, engine: str) -> list[CheckedPatch]:
    return [
        CheckedPatch(module, "load_installed", _load_installed, parameters="model_dir, cfg"),
        CheckedPatch(module, "core", _never_waiting),
        CheckedPatch(module, f"{engine}._forward", _forward, parameters="self, ids, intra_stage"),
        CheckedPatch(module, f"{engine}._prefill_end", _after_hand_back, parameters="self"),
        CheckedPatch(module, f"{engine}._reset_state", _after_hand_back, parameters="self"),
    ]


_STAGER = "edge0.prerouter.stager"
_LAYER = "shards, layer_idx, spec, options, shared_cache, prefetch_buffer"
_SAMPLE = "logits, temperature, top_k, top_p, repetition_penalty, history, seed"

PATCHES = [
    CheckedPatch(selector.MODULE, "backend", selector.renamed),
    CheckedPatch("edge0.streaming.install", "StreamingSwitchGLU", layer_class, parameters=_LAYER),
    *_engine("edge0.engine.ling", "Ling8BEngine"),
    *_engine("edge0.engine.qwen", "Qwen35Engine"),
    CheckedPatch(_STAGER, "PrerouterStager._stacked_weights", _stacked_weights, parameters="self, metas"),
    CheckedPatch("edge0.engine.base", "Edge0Engine._cap_mlx_cache", _cap_mlx_cache, parameters=""),
    CheckedPatch("edge0.engine.base", "Edge0Engine.close", _close, parameters="self"),
    CheckedPatch("edge0.engine.base", "sample", _sample, parameters=_SAMPLE),
    CheckedPatch("edge0.backends.mlx._impl.bailing_hybrid", "BailingModel.__call__", _layers),
    CheckedPatch("edge0.backends.mlx._impl.qwen3_5", "Qwen3_5TextModel.__call__", _layers),
    CheckedPatch("edge0.server.chat", "QueueServer.chat", _chat, parameters="self, req, on_token"),
]
AROUND = {selector.MODULE: lambda: selector.reading_mlx(patch.module for patch in PATCHES)}
