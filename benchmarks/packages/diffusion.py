"""A denoising step of mflux's FLUX.1-schnell, as the loop of ``generate_image`` takes it."""

from collections.abc import Iterator
from functools import partial
from itertools import count

import mlx.core as mx
from figures import Figure, milliseconds
from mflux.models.common.config.config import Config
from mflux.models.common.config.model_config import ModelConfig
from mflux.models.flux.latent_creator.flux_latent_creator import FluxLatentCreator
from mflux.models.flux.model.flux_transformer.transformer import Transformer

from backend_cuda.synthetic import models

_STEPS = 4
_MEMORY_LIMIT = 20 * 10**9
"""With none, MLX queues ops until their results fill the card, which other cases share."""
_T5_WIDTH, _CLIP_WIDTH = 4096, 768


def _steps(transformer: Transformer, pixels: int, words: int) -> Iterator[None]:
    """mflux's latents, and what its T5 encoder returns, are float32."""
    for seed in count():
        config = Config(ModelConfig.schnell(), num_inference_steps=_STEPS, height=pixels, width=pixels)
        latents = FluxLatentCreator.create_noise(seed, pixels, pixels)
        prompt = mx.random.normal((1, words, _T5_WIDTH))
        pooled = mx.random.normal((1, _CLIP_WIDTH), ModelConfig.precision)
        mx.eval(latents, prompt, pooled)
        for t in range(_STEPS):
            noise = transformer(
                t=t, config=config, hidden_states=latents, prompt_embeds=prompt, pooled_prompt_embeds=pooled
            )
            latents = config.scheduler.step(noise=noise, timestep=t, latents=latents)
            mx.eval(latents)
            yield


def flux(tiny: bool) -> Iterator[Figure]:
    mx.set_memory_limit(_MEMORY_LIMIT)
    schnell = ModelConfig.schnell()
    transformer = models.randomized(Transformer(schnell, *(1, 1) if tiny else ()), 4, ModelConfig.precision)
    for pixels in (512, 1024):
        steps = _steps(transformer, *(pixels // 512 * 16, 2) if tiny else (pixels, schnell.max_sequence_length))
        step = partial(milliseconds, next, steps)
        yield Figure(f"step at {pixels} px", "ms", step, warm_ups=_STEPS + 1, stock_warm_ups=1)
