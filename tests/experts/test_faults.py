"""Budgets, and what goes wrong with them and with the files."""

import json
import os
import threading
from unittest import mock

import mlx_lm.utils
import numpy as np
import pytest
import tiny_models

from backend_cuda import BackendError
from backend_cuda.experts import budget, files
from backend_cuda.runtime import memory

GB = 10**9
QWEN = {"dense": 1.4 * GB, "layers": [0.45 * GB] * 40, "least": 0.06 * GB}


@pytest.mark.parametrize(
    ("room", "resident", "has_pool", "on_disk"),
    [
        (budget.Room(21 * GB, 0), 40, False, False),
        (budget.Room(7 * GB, 64 * GB), 0, True, False),
        (budget.Room(14.4 * GB, 9 * GB), 20, True, False),
        (budget.Room(3.1 * GB, 2 * GB), 1, False, True),
        (budget.Room(6 * GB, 6 * GB, shared=True), 7, False, True),
    ],
)
def test_division(room, resident, has_pool, on_disk):
    found = budget.divide(room, **QWEN)
    assert (found.resident, found.pool > 0, found.host < sum(QWEN["layers"][resident:]) - 1) == (
        resident,
        has_pool,
        on_disk,
    )


def test_no_division_exceeds_its_room():
    for gpu, host, shared in np.random.default_rng(0).uniform((1.8, 0.06, 0), (24, 24, 1), (500, 3)):
        room = budget.Room(gpu * GB, host * GB, shared > 0.8)
        resident, pool, on_host = budget.divide(room, **QWEN)
        used = QWEN["dense"] + sum(QWEN["layers"][:resident]) + pool + on_host * room.shared
        assert used + budget.WORKING_BYTES // 4 <= room.gpu and (room.shared or on_host <= room.host)


def test_budgets_that_are_too_small_give_the_numbers(cpu):
    with pytest.raises(BackendError, match=r"needs 1\.71 GB of GPU memory \(1\.40 GB.*may use 1\.50 GB.*EDGE0_VRAM_GB"):
        budget.divide(budget.Room(1.5 * GB, 64 * GB), **QWEN)
    with pytest.raises(BackendError, match=r"0\.56 GB more RAM.*EDGE0_HOST_GB"):
        budget.divide(budget.Room(8 * GB, -0.5 * GB), **QWEN)


@pytest.mark.parametrize(
    ("text", "size"), [("8", 8e9), (" 8.5 ", 8.5e9), ("8GB", 8e9), ("8 GiB", 2**33), ("512mb", 512e6), ("", None)]
)
def test_sizes_as_people_type_them(monkeypatch, text, size):
    monkeypatch.setenv("EDGE0_VRAM_GB", text)
    assert budget.cap("EDGE0_VRAM_GB") == size


@pytest.mark.parametrize("text", ["lots", "-1", "8,5", "8TB", "nan", "1e999"])
def test_other_sizes_are_refused(monkeypatch, text):
    monkeypatch.setenv("EDGE0_HOST_GB", text)
    with pytest.raises(BackendError, match=r"EDGE0_HOST_GB is .*8GB"):
        budget.cap("EDGE0_HOST_GB")


def test_the_variable_alone_starts_streaming(cpu, checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("EDGE0_VRAM_GB", "0.5")
    mlx_lm.utils.load_model(checkpoint())
    assert capsys.readouterr().err.count("GB of experts stream") == 1


def cut_short(path):
    os.truncate(path, path.stat().st_size - 100)


def misplace(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    offsets = next(entry for name, entry in header.items() if "switch_mlp" in name)["data_offsets"]
    offsets[:] = (each + 2**40 for each in offsets)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("damage", [cut_short, misplace, os.remove, lambda path: path.write_bytes(b"<html>404</html>")])
def test_a_damaged_shard_is_named(cpu, checkpoint, load, damage):
    damage((folder := checkpoint()) / "model-1.safetensors")
    with pytest.raises(files.CheckpointError, match=r"model-1\.safetensors"):
        load(folder, 0, 8, 64)


def test_a_file_that_fails_or_changes_gives_no_token(backend, checkpoint, load):
    model, tokens = load(folder := checkpoint(), 0, 0, 4), tiny_models.tokens(1, 9)
    expected = np.array(model(tokens))
    with (
        mock.patch.object(os, "preadv", side_effect=OSError(5, "Input/output error")),
        pytest.raises(files.CheckpointError, match=r"Reading [\d,]+ bytes at .* Input/output error"),
    ):
        model(tokens)
    np.testing.assert_array_equal(np.array(model(tokens)), expected)
    os.utime(folder / "model-0.safetensors", (0, 0))
    with pytest.raises(files.CheckpointError, match=r"model-0\.safetensors changed"):
        model(tokens)


def test_an_interrupted_load_leaves_no_reader(cpu, checkpoint, load):
    folder, before = checkpoint(), set(threading.enumerate())
    with mock.patch.object(os, "preadv", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load(folder, 0, 8, 64)
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("edge0")]


def test_refused_memory_gives_the_numbers(gpu):
    with pytest.raises(BackendError, match=r"GB free, and the experts need 1000000\.00 GB"):
        memory.OnGpu(10**15, 0)
    with pytest.raises(BackendError, match=r"refused to pin 1000000\.00 GB"):
        memory.pinned(10**15)
