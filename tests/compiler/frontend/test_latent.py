"""Several tokens on a latent cache."""

import pytest
import tiny_models


@pytest.mark.parametrize("name", ["glm4_moe_lite", "deepseek_v3"])
def test_a_step_of_several_tokens_never_expands_the_cache(backend, twins, name):
    pair = twins(tiny_models.build(name), tolerance=1e-3)
    assert pair.decode(6, 3) == 4
    assert not pair.reasons()
