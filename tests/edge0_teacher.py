"""Drive an Edge0 engine with fixed tokens. As a script, record what unpatched Edge0 gives on MLX's CPU."""

import sys
from concurrent.futures import Future
from unittest import mock

import mlx.core as mx
import numpy as np

PROMPT, STEPS, NEXT_TURN, LAST_STEPS = np.split(np.random.default_rng(0).integers(500, size=47), [36, 42, 45])


def widen(engine):
    """Make every activation float32, by way of the embedding. Stock MLX sums bfloat16 in bfloat16."""
    trunk = getattr(engine.model, "language_model", engine.model).model
    (trunk.get("embed_tokens") or trunk.word_embeddings).set_dtype(mx.float32)
    return engine


def predictions(engine):
    """Return the experts that the prerouter has chosen for the next token."""
    if engine._pg_stager is None:
        return []
    if decoder := vars(engine).get("_edge0_cuda_decoder"):
        from edge0_cuda_shims.for_edge0.state import put

        put(decoder._state.carried, decoder._held[0])
    if engine.name == "edge0-35b":
        return [each for each in engine._pg_state.pred_inds if each is not None]
    return [engine._pg_stager._select(logits)[0] for logits in engine._pg_stager.pg_cache.values()]


def forced(engine):
    """Return the logits after each prompt and each step, the first prompt's routes, and the predicted routes."""
    layer, routes, predicted = type(engine._all_stream_layers[1]), [], []
    call = layer.__call__
    engine.reset()
    with mock.patch.object(layer, "__call__", lambda self, x, chosen: routes.append(chosen) or call(self, x, chosen)):
        engine.prefill(PROMPT.tolist())
    logits = [engine.next_logits()]
    for token in STEPS.tolist():
        logits.append(engine.step(token))
        predicted += predictions(engine)
    logits.append(engine.step(0))
    engine.prefill(NEXT_TURN.tolist())
    logits += [engine.next_logits(), *map(engine.step, LAST_STEPS.tolist())]
    return {
        "logits": np.array([np.array(each.astype(mx.float32)) for each in logits]),
        "routes": np.sort([np.array(each) for each in routes]),
        "predicted": np.sort([np.array(each) for each in predicted]),
    }


class InlinePool:
    """Arrays that Edge0 builds on its pools cannot be used on another thread."""

    def __init__(self, max_workers):
        pass

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future

    map = staticmethod(map)


if __name__ == "__main__":
    mx.set_default_device(mx.cpu)
    mx.disable_compile()  # On the CPU, it needs a C++ compiler.
    from edge0 import AutoEngine

    assert "edge0_cuda_shims" not in sys.modules
    with mock.patch("edge0.streaming.layer.ThreadPoolExecutor", InlinePool):
        np.savez(sys.argv[2], **forced(widen(AutoEngine.from_pretrained(sys.argv[1]))))
