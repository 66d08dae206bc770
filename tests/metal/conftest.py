from contextlib import nullcontext

import pytest
from metal.harness import emulating_metal


@pytest.fixture
def metal(kernels):
    with emulating_metal() if kernels.startswith("emulated") else nullcontext():
        yield kernels
