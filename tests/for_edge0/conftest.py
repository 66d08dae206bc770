from functools import cache

import pytest

from backend_cuda.synthetic.edge0 import write_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A function from a tier to its small checkpoint."""
    return cache(lambda tier: write_checkpoint(tmp_path_factory.mktemp(tier), tier))
