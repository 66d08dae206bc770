"""The methods that would keep some architectures from being compiled, in mlx-lm and in mlx-vlm's copies of them."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

from backend_cuda.runtime.versions import numbers
from edge0_cuda_shims.for_metal import _as_on_a_mac, _launches_kernels
from edge0_cuda_shims.for_mlx_lm import in_copies
from edge0_cuda_shims.patch import Patch

Function = Callable[..., Any]


def _trimming_by_tokens(original: Function) -> Function:
    """mlx-lm 0.31 takes a chunked cache's spare rows for tokens, and so drops tokens that are still in the chunk."""
    from mlx_lm._version import __version__

    @wraps(original)
    def maybe_trim_front(self: Any) -> None:
        if (rows := self.offset - self.start_position) > self.chunk_size:
            self.keys, self.values = self.keys[..., :rows, :], self.values[..., :rows, :]
            original(self)

    return maybe_trim_front if numbers(__version__) < (0, 32) else original


def _keeping_weight(layer: str, original: Function) -> Function:
    """Gemma 3n stores a weight again at each call, widened and clipped. Doing that twice gives the same as once."""

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        weight = self[layer].weight
        try:
            return original(self, *args, **kwargs)
        finally:
            self[layer].weight = weight

    return method


def _block_sparse_mask(original: Function) -> Function:
    """Phi-3-small counts a cache's blocks in Python. A trace gets the same mask from each row's number."""
    import mlx.core as mx

    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def block_sparse_mask(self: Any, q_len: Any, kv_len: Any) -> Any:
        if type(kv_len) is int or not is_recording():
            return original(self, q_len, kv_len)
        size, heads = self.blocksparse_block_size, mx.arange(self.n_heads).reshape(self.n_kv_heads, -1, 1, 1)
        key_blocks = mx.arange(kv_len) // size
        query_blocks = (kv_len - 1) // size - (q_len - 1 - mx.arange(q_len)[:, None]) // size
        ages = query_blocks - key_blocks
        is_strided = (key_blocks + heads + 1) % self.blocksparse_vert_stride == 0
        return None, (ages >= 0) & ((ages < self.blocksparse_num_local_blocks) | is_strided)

    return block_sparse_mask


def _routing_on_the_device(original: Function) -> Function:
    """DBRX reads its routes in Python and calls those experts. In a step's trace, the products take the routes."""
    import mlx.core as mx

    from backend_cuda.compiler.frontend import experts, token_axis
    from backend_cuda.compiler.frontend.opaque_ops import is_recording

    @wraps(original)
    def __call__(self: Any, x: Any) -> Any:
        if not is_recording() or token_axis.is_tracing() or self.training or len(set(map(type, self.experts))) > 1:
            return original(self, x)
        count, rows = self.num_experts_per_tok, x.reshape(-1, x.shape[-1])
        shares = mx.softmax(self.router(rows).astype(mx.float32), axis=-1)
        routes = mx.argsort(-shares, axis=-1)[:, :count]
        shares = mx.take_along_axis(shares, routes, axis=-1)
        shares = (shares / shares.sum(-1, keepdims=True)).astype(x.dtype)
        layers = {name: [each[name] for each in self.experts] for name in ("w1", "v1", "w2")}
        expert = SimpleNamespace(**{name: partial(experts.routed, layers[name], routes.flatten()) for name in layers})
        results = type(self.experts[0]).__call__(expert, mx.repeat(rows, count, axis=0))
        return (results.reshape(*shares.shape, -1) * shares[..., None]).sum(axis=1).reshape(x.shape)

    return __call__


def _sinkhorn(original: Any) -> Function:
    """DeepSeek V4.1 takes its kernel, in place of over a hundred ops, whenever it has one. That has no derivatives."""
    from backend_cuda.runtime.tracing import transforming

    loop = FunctionType(original.__code__, original.__globals__ | {"_sinkhorn_kernel": None})

    @wraps(original)
    def sinkhorn(comb: Any, *, iters: int, eps: Any) -> Any:
        return (original if _launches_kernels() and not transforming() else loop)(comb, iters=iters, eps=eps)

    return sinkhorn


def _copies_of(name: str) -> list[str]:
    return [f"mlx_lm.models.{name}", f"mlx_vlm.models.{name}.language"]


PATCHES = [
    Patch("mlx_lm.models.cache", "ChunkedKVCache.maybe_trim_front", _trimming_by_tokens),
    *in_copies(_copies_of("gemma3n"), "Gemma3nAltUp.predict", partial(_keeping_weight, "prediction_coefs")),
    *in_copies(_copies_of("gemma3n"), "Gemma3nAltUp.correct", partial(_keeping_weight, "correction_coefs")),
    *in_copies(_copies_of("phi3small"), "Attention._block_sparse_mask", _block_sparse_mask),
    *in_copies(_copies_of("dbrx"), "SparseMoeBlock.__call__", _routing_on_the_device),
    _as_on_a_mac("mlx_lm.models.deepseek_v41", "_sinkhorn_kernel", "_make_sinkhorn_kernel"),
    Patch("mlx_lm.models.deepseek_v41", "_sinkhorn", _sinkhorn, optional=True),
]
