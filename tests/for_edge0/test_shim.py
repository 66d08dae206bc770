"""The shim's own logic, on a stand-in that has Edge0's names and nothing else."""

from textwrap import dedent

import pytest
from processes import python

_MODEL = "from mlx_lm.models.base import scaled_dot_product_attention"
STAND_IN = {
    "__init__": "",
    "backends/__init__": """
        import os, subprocess, types
        from edge0 import bystander
        if os.environ.get("EDGE0_BACKEND", "mlx") != "mlx":
            raise ImportError("only mlx")
        import mlx.core
        child = subprocess.check_output(["printenv", "EDGE0_BACKEND"], text=True).strip()
        backend = types.SimpleNamespace(name="mlx", version="1")
        """,
    "bystander": "import os; saw = os.environ['EDGE0_BACKEND']",
    "backends/mlx/_impl/bailing_hybrid": _MODEL,
    "backends/mlx/_impl/qwen3_5": "",
    "backends/mlx/_impl/qwen3_next": _MODEL,
    "streaming/install": """
        class StreamingSwitchGLU:
            def __init__(self, shards, layer_idx, spec, options, shared_cache, prefetch_buffer): ...
        """,
    "engine/base": "",
    "engine/ling": "",
    "engine/qwen": "",
    "prerouter/stager": "",
    "server/chat": """
        class QueueServer:
            def chat(self, req, on_token=None):
                return req()
        """,
}


@pytest.fixture
def with_stand_in(tmp_path):
    def run(source, changes=(), **keywords):
        for name, text in (STAND_IN | dict(changes)).items():
            if text is not None:
                path = tmp_path / "edge0" / f"{name}.py"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(dedent(text))
        return python(source, PYTHONPATH=tmp_path, EDGE0_BACKEND="cpu", **keywords)

    return run


def test_only_the_selector_reads_mlx_and_all_is_undone(with_stand_in):
    with_stand_in("""
        import os, backend_cuda
        from edge0 import backends, bystander
        from edge0.streaming import install
        assert backends.child == bystander.saw == backends.backend.name == "cpu" and backends.backend.version == "1"
        assert backends.os is os and install.StreamingSwitchGLU.__name__ == "ExpertLayer"
        backend_cuda.deactivate()
        assert backends.backend.name == "mlx" and install.StreamingSwitchGLU.__name__ == "StreamingSwitchGLU"
        """)


def test_requests_generate_on_one_thread_if_each_would_get_its_own_streams(with_stand_in):
    with_stand_in("""
        import threading, pytest, mlx.core as mx
        from edge0.server.chat import QueueServer
        server, used = QueueServer(), []
        threads = [threading.Thread(target=lambda: used.append(server.chat(threading.current_thread))) for _ in "abc"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        pytest.raises(ZeroDivisionError, server.chat, lambda: 1 / 0)
        lasting = hasattr(mx, "new_thread_local_stream")
        assert set(used) == ({server.chat(threading.current_thread)} if lasting else set(threads)) and len(used) == 3
        """)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine/qwen": None}, "it has no module edge0.engine.qwen"),
        ({"streaming/install": ""}, "it has no edge0.streaming.install.StreamingSwitchGLU"),
        ({"streaming/install": "def StreamingSwitchGLU(path): ..."}, "StreamingSwitchGLU takes (path), not (shards, "),
    ],
)
def test_an_unknown_edge0_is_refused(with_stand_in, changes, message):
    last = with_stand_in("import edge0.backends, edge0.streaming.install", changes, status=1).stderr.splitlines()[-1]
    assert "BackendError" in last and message in last and "pre-edge0-infer" in last
