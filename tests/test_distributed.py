"""Several ranks on this machine, started by ``mlx.launch``."""

import json
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from mlx_lm.models.qwen3_5 import Qwen3_5TextModel
from processes import TESTS, run
from sharded_rank import STEPS

from backend_cuda.runtime import backend, probe

CASES = [
    *(f"{name}:tensor:1:" for name in ("llama", "deepseek_v3", "qwen3_5")),
    *(f"llama:tensor:1:{mishap}" for mishap in ("disagrees", "changes")),
    "llama:tensor:3:declines",
    "deepseek_v3:pipeline:1:",
    *(["qwen3_5:pipeline:1:"] if hasattr(Qwen3_5TextModel, "pipeline") else []),  # mlx-lm has it from 0.32.
    *(f":function::{mishap}" for mishap in ("", "declines", "disagrees")),
]
REPLAYS = {"": STEPS, "changes": 2, "declines": 0, "disagrees": 0}


def free_ports(count):
    """Return the first of ``count`` free ports in a row."""
    while True:
        with ExitStack() as stack:
            first, *others = (stack.enter_context(socket.socket()) for _ in range(count))
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                for i, each in enumerate(others, 1):
                    each.bind(("127.0.0.1", port + i))
            except OSError:
                continue
            return port


def launch(folder, selected, transport, ranks, *cases):
    """Return each rank's report. ``mlx.launch`` exits with 0 whatever its ranks do."""
    port = free_ports(ranks)
    options = ["--backend", transport, "-n", ranks, "--starting-port", port, "--nccl-port", port]
    command = ["env", sys.executable, TESTS / "sharded_rank.py", folder, transport, *cases]
    launcher = ["-c", "from mlx._distributed_utils.launch import main; main()"]
    process = run(
        "bash",
        "-c",
        'exec "$@" < /dev/null',
        "-",
        sys.executable,
        *launcher,
        *options,
        *command,
        EDGE0_BACKEND=selected,
    )
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert len(reports) == ranks, process.stdout + process.stderr
    return reports


def check(ranks, selected):
    """A case is ``model:kind:batch:mishap``, and the mishap befalls the last rank alone."""
    for reports in ranks:
        for case, report in reports.items():
            counters, mishap = report["step"], case.rpartition(":")[2] if reports is ranks[-1] else ""
            assert report["backend"] == selected
            assert report["error"] < 1e-3, case
            assert counters.get("replays", 0) == REPLAYS[mishap], (case, counters)
            if len(ranks) > 1 and case.endswith(":"):
                assert report["bits"] == ranks[0][case]["bits"], case  # Each rank samples for itself.
                assert counters["launch: all_gather" if ":pipeline:" in case else "launch: all_sum"] >= STEPS


def test_two_ranks_give_the_single_process_result(tmp_path):
    check(launch(tmp_path, "cpu", "ring", 2, *CASES), "cpu")


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path):
    check(launch(tmp_path, "cuda", "nccl", 1, "llama:tensor:1:"), "cuda")


@pytest.mark.gpu
def test_two_ring_ranks_on_the_gpu(tmp_path):
    """Mishaps are the same on any backend, so they are left out."""
    cases = ["llama:tensor:1:", "qwen3_5:tensor:1:", "deepseek_v3:pipeline:1:", ":function::"]
    check(launch(tmp_path, "cuda", "ring", 2, *cases), "cuda")


@pytest.fixture
def launcher(cpu, monkeypatch):
    """MLX's launcher on two GPUs, with the commands that it would run in ``started``."""
    from mlx._distributed_utils import launch

    monkeypatch.setattr(launch, "started", [], raising=False)
    monkeypatch.setattr(launch, "Popen", lambda command, **_: launch.started.append(command))
    monkeypatch.setattr(probe, "query_driver", lambda: SimpleNamespace(gpus=[None, None]))
    monkeypatch.setattr(backend, "active", "cuda")
    return launch


def test_a_remote_rank_gets_the_variable(launcher):
    launcher.RemoteProcess(1, "elsewhere.invalid", None, None, {}, [], ["script"])
    assert "export EDGE0_BACKEND=cuda;" in launcher.started[0]
    assert "CUDA_VISIBLE_DEVICES" not in launcher.started[0]


def test_local_ranks_take_turns_at_the_visible_gpus_unless_told(launcher, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    for rank, variables in enumerate([[], [], [], ["CUDA_VISIBLE_DEVICES=1"]]):
        launcher.RemoteProcess(rank, "127.0.0.1", None, None, {}, variables, ["script"])
    assert [each.rpartition("CUDA_VISIBLE_DEVICES=")[2][0] for each in launcher.started] == ["4", "6", "4", "1"]


def test_mpi_ranks_get_the_variable(launcher, monkeypatch):
    def record(command, **_):
        launcher.started.append(command)
        return SimpleNamespace(stdout=b"mpirun")

    monkeypatch.setattr(launcher, "run", record)
    launcher.launch_mpi(None, [], SimpleNamespace(env=[], verbose=False, cwd=None, mpi_arg=[]), ["script"])
    assert "-x EDGE0_BACKEND=cuda" in " ".join(launcher.started[-1])
