import mlx.core as mx
import pytest


@pytest.fixture
def repaired(backend, monkeypatch):
    """With no GPU, the repairs take the CPU for one, so that their routes still run."""
    from backend_cuda.repairs import common

    if backend == "reference":
        monkeypatch.setattr(common, "_BACKEND", "cpu")
        monkeypatch.setattr(common, "_DEVICE", mx.cpu)
    return backend


@pytest.fixture
def stock(repaired, monkeypatch):
    """Wrap a function to run on MLX's CPU stream, with no repair."""
    from backend_cuda.repairs import common

    def unrepaired(function):
        def call(*arguments, **keywords):
            with mx.stream(mx.cpu), monkeypatch.context() as patch:
                patch.setattr(common, "_BACKEND", "none")
                mx.eval(result := function(*arguments, **keywords))
                return result

        return call

    return unrepaired
