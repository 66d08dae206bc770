"""Several ranks on this machine, started by ``mlx.launch``."""

import json
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from processes import TESTS, run

from backend_cuda.runtime import backend, probe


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


def check(reports, selected, cases):
    for report in reports:
        assert (report["backend"], report["size"]) == (selected, len(reports))
        assert report["kernels" if selected == "cuda" else "reference"]
        declined = [count for key, count in report["step"].items() if key.startswith("declined")]
        assert sum(declined) == 4 * len(cases) * (len(reports) > 1), report["step"]  # Each case has four steps.
        assert report["errors"] == dict.fromkeys(cases, pytest.approx(0, abs=1e-3))


def test_two_ranks_give_the_single_process_result(tmp_path):
    cases = ["llama:tensor", "deepseek_v3:tensor", "qwen3_5:tensor", "deepseek_v3:pipeline"]
    check(launch(tmp_path, "cpu", "ring", 2, *cases), "cpu", cases)


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path):
    check(launch(tmp_path, "cuda", "nccl", 1, "llama:tensor"), "cuda", ["llama:tensor"])


@pytest.mark.gpu
def test_two_ring_ranks_on_the_gpu(tmp_path):
    cases = ["llama:tensor", "deepseek_v3:pipeline"]
    check(launch(tmp_path, "cuda", "ring", 2, *cases), "cuda", cases)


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
