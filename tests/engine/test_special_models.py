"""The architectures that need more than the usual caches and ops, compiled against op by op."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from megakernel_check import assert_matches
from mlx_lm.models import cache as lm
from mlx_lm.tuner.lora import LoRALinear
from oracle import exact, normal

import backend_cuda
from backend_cuda.compiler.ir.graph import Op
from backend_cuda.kv import positions

IS_OLD = mlx_lm.__version__.startswith("0.31")


def assert_same_caches(pair):
    """Each has the same counters, and the same rows in use."""
    for ours, plain in zip(leaves(pair.cache), leaves(pair.plain), strict=True):
        start = getattr(plain, "start_position", 0)
        assert (ours.offset, getattr(ours, "start_position", 0)) == (plain.offset, start)
        for name in ("keys", "values"):
            got, wanted = (exact(getattr(each, name)[:, :, : plain.offset - start]) for each in (ours, plain))
            np.testing.assert_allclose(got, wanted, atol=1e-3)


def leaves(caches):
    return [each for layer in caches for each in getattr(layer, "caches", [layer])]


@pytest.mark.parametrize("name", ["llama4", "deepseek_v32"])
def test_caches_stay_as_they_would_be(cpu, twins, name):
    pair = twins(name)
    for steps, trimmed in ((2, 0), (22, 3), (1, 1), (2, 0)):
        assert pair.decode(steps) == steps
        assert_same_caches(pair)
        pair.both(lambda layer: layer.trim(trimmed))  # noqa: B023
    pair.prompts(18)
    assert_same_caches(pair)
    pair.cache, pair.plain = pair.plain, pair.cache
    assert pair.decode(2) == 2
    assert pair.counted("traces") == (2 if name == "deepseek_v32" else 1)


@pytest.mark.skipif(IS_OLD, reason="mlx-lm 0.31 saves neither a trimmed chunk's offset nor an empty array")
@pytest.mark.parametrize("name", ["llama4", "deepseek_v32"])
def test_save_and_load(cpu, twins, tmp_path, name):
    pair = twins(name, 9)
    pair.decode(4)
    lm.save_prompt_cache(path := str(tmp_path / "cache.safetensors"), pair.cache)
    pair.cache = lm.load_prompt_cache(path)
    assert pair.decode(2) == 2


def test_chunks_give_what_one_call_without_a_cache_does(cpu, small):
    model, tokens = tiny_models.build("llama4"), tiny_models.tokens(1, 44)
    cache = lm.make_prompt_cache(model)
    pieces = mx.split(tokens, [3, *range(21, 32), 35, 38, 41], axis=1)
    got = mx.concatenate([model(piece, cache=cache) for piece in pieces], axis=1)
    assert backend_cuda.stats()["step"]["replays"] == 11
    assert cache[0].keys.shape[2] <= tiny_models.WINDOW + positions.SMALLEST_CAPACITY
    with tiny_models.on_the_cpu():
        np.testing.assert_allclose(exact(got), exact(model(tokens)), atol=1e-3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_trimmed_rows_are_hidden_from_a_model_with_no_mask(cpu, small, by_hand):
    def step(x, cache):
        cache[0].maybe_trim_front()
        keys, values = cache[0].update_and_fetch(x, 2 * x)
        bias = 0.1 * mx.arange(keys.shape[2])
        if by_hand:
            return mx.softmax(mx.tanh(x @ keys.swapaxes(2, 3)) + bias, axis=-1) @ values
        return mx.fast.scaled_dot_product_attention(x, keys, values, scale=0.1, mask=bias)

    compiled, ours, plain = backend_cuda.compile_step(step), [lm.ChunkedKVCache(4)], [lm.ChunkedKVCache(4)]
    for seed in range(24):
        x = normal((1, 2, 1, 32), mx.float32, seed)
        np.testing.assert_allclose(exact(compiled(x, ours)), exact(step(x, plain)), atol=1e-4)
    assert backend_cuda.stats()["step"]["replays"] >= 20


def test_a_top_k_takes_all_of_a_shorter_cache(cpu, small):
    def step(x, cache):
        keys, _ = cache[0].update_and_fetch(x, x)
        return mx.sort(mx.argpartition(keys[..., 0], -1, axis=-1)[..., :6])

    compiled, cache = backend_cuda.compile_step(step), [lm.KVCache()]
    assert [compiled(normal((1, 1, 1, 32), seed=n), cache).shape[-1] for n in range(8)] == [1, 2, 3, 4, 5, 6, 6, 6]


@pytest.mark.parametrize("picked", [8, 130])
def test_prompts_on_each_side_of_a_top_k(cpu, twins, picked):
    model = tiny_models.build("deepseek_v32", num_hidden_layers=1, index_topk=picked)
    for lengths in ((picked, 17), (picked + 1, 19), (picked - 1,)):
        assert twins(model, cache=lm.make_prompt_cache(model)).prompts(*lengths) == len(lengths)
    assert twins.counted("traces", "prompt") == 2


def test_a_padded_batch_past_its_top_k(cpu, twins):
    assert twins("deepseek_v32", [7, 2, 3]).decode(11) == 11


@pytest.mark.parametrize("name", ["llama4", "deepseek_v32", "dbrx"])
def test_kernels(main_kernels, twins, name):
    with tiny_models.on_the_cpu():
        model = tiny_models.build(name, **{} if name == "llama4" else {"num_hidden_layers": 1, "n_layers": 1})
        pair = twins(model, 11, tolerance=1e-3)
    pair.op_by_op = tiny_models.on_the_cpu
    assert pair.decode(2) == 2


@pytest.mark.parametrize(("lengths", "tokens"), [([66, 70, 3], 1), (70, 2)])
def test_latent_caches_on_tensor_cores(main_kernels, uncompiled, monkeypatch, lengths, tokens):
    monkeypatch.setattr("backend_cuda.tuning.megakernel.SMALL_VALUE", 1024)  # The picked rows are then not copied.
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 16, "qk_rope_head_dim": 64}
    name = "deepseek_v3" if tokens > 1 else "deepseek_v32"
    with tiny_models.on_the_cpu():
        model = tiny_models.build(name, mx.float16, **sizes, index_n_heads=16, index_head_dim=64)
        cache = tiny_models.prefilled(model, lengths)
    step = tiny_models.traced_step(model, cache, tiny_models.tokens(np.size(lengths), tokens))
    assembly = assert_matches(*step, 5e-3).assembly
    assert "accumulate_on_tensor_cores<" in assembly.source
    assert sum(node.op == Op.GEMV and node.inputs[2].op == Op.INPUT for node in assembly.schedule.nodes) == 1


@pytest.mark.parametrize(("dtype", "context"), [(mx.float32, 3000), (mx.bfloat16, 2029)], ids=["float32", "bfloat16"])
def test_deepseek_v32_attention_at_its_published_widths(gpu, twins, dtype, context):
    """Random keys score so alike that bfloat16's rounding would pick dozens of others, so it leaves few keys out."""
    sizes = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    model = tiny_models.build("deepseek_v32", dtype, num_hidden_layers=1, first_k_dense_replace=1, **sizes)
    cache = tiny_models.prefilled(model, 2)
    for seed, each in enumerate(leaves(cache)):
        shapes = [(1, 1, context - 2, x.shape[3]) for x in (each.keys, each.values)]
        each.update_and_fetch(*(normal(shape, dtype, 2 * seed + i) for i, shape in enumerate(shapes)))
    pair = twins(model, cache=cache, tolerance=0.05)
    assert (pair.prompts(20), pair.decode(3)) == (1, 3)


def test_gemma3n_with_shared_caches_keeps_its_weights(cpu, twins):
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "activation_sparsity_pattern": None}
    model = tiny_models.build("gemma3n", **sizes, layer_types=2 * tiny_models.REQUIRED["layer_types"])
    pair = twins(model)
    assert (pair.decode(6), pair.prompts(5), pair.decode(1)) == (6, 1, 1)
    assert not pair.counted("invalidations")


def test_phi3small_past_its_local_blocks(cpu, twins):
    sizes = {"blocksparse_block_size": 32, "blocksparse_num_local_blocks": 1, "blocksparse_vert_stride": 3}
    pair = twins(tiny_models.build("phi3small", **sizes), 20)
    assert (pair.prompts(74), pair.decode(4)) == (1, 4)


@pytest.mark.skipif(IS_OLD, reason="mlx-lm 0.31 indexes the sequences with them")
def test_phi3small_rules_out_its_dummy_tokens(cpu, small):
    model = tiny_models.build("phi3small")
    model._dummy_tokenizer_ids = mx.array([3, 100])
    logits = exact(model(tiny_models.tokens(1, 1), cache=tiny_models.prefilled(model)))
    assert np.flatnonzero(np.isinf(logits)).tolist() == [3, 100]
    assert backend_cuda.stats()["step"]["replays"] == 1


def test_dbrx_notices_a_change_to_any_expert(cpu, twins):
    pair = twins("dbrx", [4, 2])
    assert pair.decode(2) == 2
    for expert in pair.model.layers[0].ffn.experts:
        expert.w2.scales = 2 * expert.w2.scales
    assert pair.decode(4) == 2
    expert.v1 = LoRALinear.from_base(expert.v1)
    assert pair.decode(4) == 0


@pytest.mark.parametrize(
    "name", ["llama4", "deepseek_v32", "glm_moe_dsa", "gemma3n", "gpt_bigcode", "phi3small", "dbrx"]
)
def test_copies_in_mlx_vlm(cpu, twins, name):
    pytest.importorskip("mlx_vlm")
    import tiny_vlms

    model, inputs = tiny_vlms.build(name), tiny_vlms.prompt(name, 6)
    got = exact(tiny_vlms.logits(model, inputs, 5))
    assert twins.counted("replays") >= 5
    with twins.op_by_op():
        np.testing.assert_allclose(got, exact(tiny_vlms.logits(model, inputs, 5)), atol=1e-3)
