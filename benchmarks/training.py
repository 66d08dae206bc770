"""Time mlx-lm's LoRA training step, with its default adapters, on full-size models with random weights."""

import argparse
import time
from functools import partial
from statistics import median

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import sides
from mlx.optimizers import Adam
from mlx_lm.lora import CONFIG_DEFAULTS
from mlx_lm.tuner.trainer import default_loss
from mlx_lm.tuner.utils import linear_to_lora_layers

from backend_cuda.synthetic import models
from backend_cuda.synthetic.configs import CONFIGS


def time_steps(model: nn.Module, batch: int, tokens: int, steps: int) -> str:
    """Take the steps as ``mlx_lm.tuner.trainer.train`` does. The first, which compiles, is timed apart."""
    optimizer, loss_and_gradient = Adam(CONFIG_DEFAULTS["learning_rate"]), nn.value_and_grad(model, default_loss)
    state = [model.state, optimizer.state, mx.random.state]
    optimizer.init(model.trainable_parameters())

    @partial(mx.compile, inputs=state, outputs=state)
    def step(text: mx.array, lengths: mx.array) -> mx.array:
        (loss, _), gradient = loss_and_gradient(model, text, lengths)
        optimizer.update(model, gradient)
        return loss

    text, lengths = np.random.default_rng(0).integers(0, 30000, (batch, tokens + 1), np.int32), [[0, tokens]] * batch
    seconds, losses = [], []
    mx.reset_peak_memory()
    for _ in range(1 + steps):
        start = time.perf_counter()
        loss = step(mx.array(text), mx.array(lengths))
        mx.eval(loss, state)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    typical = median(seconds[1:])
    return (
        f"{1000 * typical:.0f} ms a step, {batch * tokens / typical:,.0f} tok/s, {mx.get_peak_memory() / 1e9:.1f} GB, "
        f"first step {seconds[0]:.1f} s, loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(CONFIGS))
    parser.add_argument("--batch", type=int, default=CONFIG_DEFAULTS["batch_size"])
    parser.add_argument("--tokens", type=int, default=256, help="per sequence")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--layers", type=int, help="shorten the model")
    parser.add_argument("--no-stock", action="store_true", help="skip stock MLX, which compiles for up to a minute")
    args = parser.parse_args()
    sides.activate()
    print(f"{mx.device_info()['device_name']}, MLX {mx.__version__}, {args.batch} x {args.tokens} tokens")
    for name in args.models:
        model = models.build(name, **({"num_hidden_layers": args.layers} if args.layers else {})).freeze()
        linear_to_lora_layers(model, CONFIG_DEFAULTS["num_layers"], CONFIG_DEFAULTS["lora_parameters"])
        start = model.train().trainable_parameters()
        mx.eval(start)
        print(f"{name}, ours: {time_steps(model, args.batch, args.tokens, args.steps)}", flush=True)
        if not args.no_stock:
            with sides.stock():
                figures = time_steps(model.update(start), args.batch, args.tokens, args.steps)
            print(f"{name}, stock: {figures}", flush=True)
        del model, start
        mx.clear_cache()


if __name__ == "__main__":
    main()
