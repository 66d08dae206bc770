from contextlib import contextmanager

import mlx.core as mx
import pytest

import backend_cuda


@pytest.fixture
def stock(uncompiled):
    """Return a context in which the rest of the test runs on the CPU, with none of our patches."""

    @contextmanager
    def stock():
        backend_cuda.deactivate()
        with mx.stream(mx.cpu):
            yield

    return stock
