"""Limits of the process's own control group and of its ancestors, in a made-up ``/proc`` and ``/sys``."""

import pytest

from backend_cuda.experts import budget, cgroups

GB = 10**9
JOB = "/system.slice/slurm:job/step"
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_SELF", tmp_path)

    def machine(memberships, mounts, files):
        lines = (f"30 2 0:9 {root} {tmp_path / at} rw shared:4 - {kind} none rw\n" for kind, root, at in mounts)
        files = files | {
            "cgroup": "\n".join(memberships),
            "mountinfo": "1 0 8:1 / / rw - ext4 /dev/a rw\n" + "".join(lines),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        return sorted(cgroups.headroom(own=GB))

    return machine


def test_version_2(machine):
    files = {
        f"v2{JOB}/memory.max": "max",
        f"v2{JOB}/memory.high": 9 * GB,
        f"v2{JOB}/../memory.max": 8 * GB,
        f"v2{JOB}/../memory.current": 7 * GB,
        f"v2{JOB}/../memory.stat": f"anon {3 * GB}\nactive_file {GB}\ninactive_file {3 * GB}",
        "v2/system.slice/memory.max": 20 * GB,
        "v2/user.slice/memory.max": GB,
    }
    assert machine([f"0::{JOB}"], [("cgroup2", "/", "v2")], files) == [5 * GB, 8 * GB, 19 * GB]


def test_version_1_beside_an_unused_version_2(machine):
    files = {
        f"memory{JOB}/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/system.slice/memory.limit_in_bytes": 6 * GB,
        "memory/system.slice/memory.usage_in_bytes": 5 * GB,
        "memory/system.slice/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GB}",
        "memory/other/memory.limit_in_bytes": GB,
    }
    mounts = [("cgroup", "/", "cpu"), ("cgroup", "/", "memory"), ("cgroup2", "/", "unified")]
    assert machine([f"4:memory:{JOB}", "3:cpu,cpuacct:/other", "0::/"], mounts, files) == [4 * GB, V1_UNLIMITED - GB]


@pytest.mark.parametrize(
    ("membership", "kind", "root", "name"),
    [
        ("0::/init", "cgroup2", "/", "memory.max"),
        ("4:memory:/docker/1/init", "cgroup", "/docker/1", "memory.limit_in_bytes"),
    ],
)
def test_a_container_sees_its_own_group_as_the_root(machine, membership, kind, root, name):
    files = {f"sys/{name}": 3 * GB, f"sys/init/{name}": 4 * GB}
    assert machine([membership], [(kind, root, "sys")], files) == [2 * GB, 3 * GB]


def test_the_budget_is_within_the_limit(cpu, machine):
    assert not list(cgroups.headroom(0))
    free = budget.measure().host
    machine([f"0::{JOB}"], [("cgroup2", "/", "v2")], {f"v2{JOB}/memory.max": budget.HOST_SPARE_BYTES})
    assert budget.measure().host < min(0, free)
