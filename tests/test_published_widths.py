"""One sublayer of each kind at its published width, on the GPU, against float32 on the CPU.

Kernels are chosen by width, so a small model can hide a fault. Each sublayer gets inputs of its own and is compared
without the residual stream, which would drown its error.
"""

from importlib import import_module
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_map_with_path
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from mlx_lm.models.switch_layers import SwitchGLU
from oracle import E2M1, exact, normal

import backend_cuda
from backend_cuda.synthetic.configs import CONFIGS, HEADLINE
from backend_cuda.synthetic.edge0_tiers import TIERS
from backend_cuda.synthetic.models import randomized

PROMPT, STEPS = 136, 6  # The prompt fills gpt-oss's window.
TOLERANCES = {mx.bfloat16: 0.05, mx.float32: 0.002}
"""Of each token's output. Rounding costs up to 2% in bfloat16, and float32 meets adapters in float16."""
SMALLER = {"num_hidden_layers": 4, "vocab_size": 512, "num_experts": 32, "num_local_experts": 8}
EDGE0 = {"8b": "bailing_hybrid", "35b": "qwen3_5_moe"}
MIXERS = ("self_attn", "linear_attn", "attention")


class Sublayer(nn.Module):
    def __init__(self, norm, body, layer=None):
        """A mixer of tokens has the index of its ``layer``, for its cache."""
        super().__init__()
        self.norm, self.body, self.layer = norm, body, layer

    def __call__(self, x, caches):
        if self.layer is None:
            return self.body(self.norm(x))
        cache = caches[self.layer]
        mask = None if isinstance(cache, ArraysCache) else create_attention_mask(x, cache, self.window, self.dense_mask)
        return self.body(self.norm(x), mask, cache)


def architecture(name):
    """Return a model with no weights yet, and its configuration."""
    if name in EDGE0:
        pytest.importorskip("edge0")
        module, config = import_module(f"edge0.backends.mlx._impl.{EDGE0[name]}"), TIERS[name](True).config
        if text := config.get("text_config"):
            text |= SMALLER | {"num_experts_per_tok": 4}
    else:
        config = CONFIGS[name]
        module = pytest.importorskip(f"mlx_lm.models.{config['model_type']}")
    return module.Model(module.ModelArgs.from_dict(config | SMALLER)), config


def sublayers_of(name):
    """Return the first sublayer of each kind, with weights, and the function that makes their caches."""
    model, config = architecture(name)
    text, kinds = model.get("language_model", model), {}
    for i, (layer, cache) in enumerate(zip(model.layers, make_prompt_cache(model), strict=True)):
        mixer = Sublayer(layer.input_layernorm, next(layer[key] for key in MIXERS if key in layer), i)
        mixer.window, mixer.dense_mask = getattr(cache, "max_size", None), config.get("model_type") == "bailing_moe_v3"
        kinds.setdefault(f"{type(mixer.body).__name__} with {type(cache).__name__}", mixer)
        kinds.setdefault(type(layer.mlp).__name__, Sublayer(layer.post_attention_layernorm, layer.mlp))
    kinds["head"] = Sublayer(text.model.norm, text.lm_head)
    chosen = randomized(nn.Sequential(*kinds.values()), 4, mx.bfloat16, config.get("expert_mode"))

    def varied(path, x):
        """Norms start as ones and biases as zeros, which would hide a wrong index."""
        if x.ndim > 1:
            return x
        dtype = mx.float32 if path.endswith(("A_log", "expert_bias")) else x.dtype
        return (x + normal(x.shape, dtype, len(path)) / 8).astype(dtype)

    mx.eval(chosen.update(tree_map_with_path(varied, chosen.parameters())).parameters())
    if name in EDGE0:
        adapt(model, TIERS[name](True).lora)
    used = {each.layer for each in kinds.values()}
    return kinds, lambda: [cache if i in used else None for i, cache in enumerate(make_prompt_cache(model))]


def adapt(model, tensors):
    """Add Edge0's adapters, where its checkpoints have them."""
    from edge0.adapters.lora import LoraLinear

    modules = dict(model.named_modules())
    for a, b in zip(tensors[::2], tensors[1::2], strict=True):
        owner, name, _ = a.name.rsplit(".", 2)
        if "scales" in modules.get(f"{owner}.{name}", ()):
            pair = [normal(each.shape, mx.float16) * each.deviation for each in (a, b)]
            mx.eval(pair)
            modules[owner][name] = LoraLinear(modules[owner][name], *pair, 2.0)


def on_host(x):
    return np.array(x.astype(mx.float32))


def decoded(w, scales, biases, group_size, bits, mode):
    """Return a matrix in NumPy's float32. MLX's own product on the CPU would take minutes."""
    codes = np.array(w).view(np.uint8)
    codes = codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1)
    codes = codes.reshape(*scales.shape, group_size)
    if mode == "mxfp4":
        values = E2M1.astype(np.float32)[codes] * np.exp2(on_host(scales) - 127)[..., None]
    else:
        values = codes * on_host(scales)[..., None] + on_host(biases)[..., None]
    return values.reshape(*scales.shape[:-1], -1)


def quantized_matmul(x, w, scales, biases=None, transpose=True, **packing):
    dense = decoded(w, scales, biases, **packing)
    return mx.array(on_host(x) @ (dense.swapaxes(-1, -2) if transpose else dense))


def gather_qmm(x, w, scales, biases, rhs_indices, transpose, sorted_indices, global_scale=None, **packing):
    experts = np.array(rhs_indices)
    rows = np.broadcast_to(on_host(x)[..., 0, :], (*experts.shape, x.shape[-1]))
    out = np.empty((*experts.shape, w.shape[1]), np.float32)
    for e in map(int, np.unique(experts)):
        out[experts == e] = (
            rows[experts == e] @ decoded(w[e], scales[e], biases if biases is None else biases[e], **packing).T
        )
    return mx.array(out[..., None, :])


class Routed(Exception):
    pass


def routes(sublayer, x):
    def stop(_self, _x, indices):
        raise Routed(np.sort(np.array(indices)))

    with mock.patch.object(SwitchGLU, "__call__", stop), pytest.raises(Routed) as stopped:
        sublayer(x, None)
    return stopped.value.args[0]


def inputs_for(sublayer, seed):
    """A router gets tokens that are far from a tie: noise well above rounding leaves their experts the same."""
    tokens, width = PROMPT + STEPS, sublayer.norm.weight.size
    if not any(isinstance(each, SwitchGLU) for each in sublayer.modules()):
        return normal((1, tokens, width), seed=seed)
    x = normal((1, 8 * tokens, width), seed=seed).astype(mx.float32)
    chosen, firm = routes(sublayer, x), True
    for noise in (normal(x.shape, mx.float32, 100 + i) / 32 for i in range(6)):
        firm &= ((routes(sublayer, x + noise) == chosen) & (routes(sublayer, x - noise) == chosen)).all(-1)[0]
    assert firm.sum() >= tokens
    return x[:, mx.array(np.flatnonzero(firm)[:tokens])].astype(mx.bfloat16)


def reference(sublayers, caches):
    """Return each sublayer's inputs, and its outputs for all the tokens at once."""
    mx.disable_compile()  # On the CPU, it needs a C++ compiler.
    try:
        with mx.stream(mx.cpu), mock.patch.multiple(mx, quantized_matmul=quantized_matmul, gather_qmm=gather_qmm):
            inputs = [inputs_for(each, seed) for seed, each in enumerate(sublayers)]
            return inputs, [
                exact(each(x.astype(mx.float32), caches)) for each, x in zip(sublayers, inputs, strict=True)
            ]
    finally:
        mx.enable_compile()


@pytest.mark.parametrize("name", [*HEADLINE, *EDGE0])
def test_a_prompt_and_decode_steps(gpu, name):
    kinds, make_caches = sublayers_of(name)
    sublayers = list(kinds.values())
    inputs, expected = reference(sublayers, make_caches())

    def step(xs, caches):
        return [each(x, caches) for each, x in zip(sublayers, xs, strict=True)]

    ways = {"op by op": step, "compiled": backend_cuda.compile_step(step, ignore=["last_topk"])}
    dtypes = [mx.bfloat16, mx.float32][: 1 + (name in EDGE0)]  # Edge0's later layers get float32.
    errors = {}
    backend_cuda.reset_stats()
    for dtype, way in ((dtype, way) for dtype in dtypes for way in ways):
        caches, xs = make_caches(), [x.astype(dtype) for x in inputs]
        parts = [step([x[:, :PROMPT] for x in xs], caches)]
        parts += (ways[way]([x[:, i : i + 1] for x in xs], caches) for i in range(PROMPT, PROMPT + STEPS))
        for kind, right, *outputs in zip(kinds, expected, *parts, strict=True):
            error = np.concatenate(list(map(exact, outputs)), axis=1) - right
            errors[kind, dtype, way] = (np.linalg.norm(error, axis=-1) / np.linalg.norm(right, axis=-1)).max()
    print(*(f"{key}: {error:.4f}" for key, error in errors.items()), sep="\n")
    assert {key: error for key, error in errors.items() if not error < TOLERANCES[key[1]]} == {}
    assert backend_cuda.stats()["step"]["replays"] >= len(dtypes) * STEPS // 2
    assert not backend_cuda.stats()["reference"]
