"""MLX's part of the kernel cache. Without a GPU, real cubins are written as MLX writes them."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from textwrap import dedent

import pytest
from processes import python

from backend_cuda.runtime import environment, mlx_cache
from backend_cuda.runtime.probe import Driver, Gpu

PACKAGES = {"mlx": "0.32.5", "mlx-cuda-13": "0.32.5", "nvidia-cuda-nvrtc": "13.0.88"}
NAMES = b"first\t_Z5first\nother\t_Z5other\n"
LONG = "a" * 245 + "/b.c"
START = f"""
import json, os, pathlib, sys
from backend_cuda.runtime import environment
from backend_cuda.runtime import probe
os.environ.update(environment.defaults({PACKAGES}, probe.Driver((13, 0), (probe.Gpu(90, 1, 1),))))
slot = pathlib.Path(os.environ["MLX_PTX_CACHE_DIR"])

def compiles(name):
    (slot / name).parent.mkdir(exist_ok=True)
    for suffix, data in (".ptx", pathlib.Path(os.environ["CUBIN"]).read_bytes()), (".txt", {NAMES}), (".cu", b"source"):
        (slot / (name + suffix)).write_bytes(data)

def finds():
    return sorted(str(path.relative_to(slot))[:-4] for path in slot.rglob("*.ptx"))
"""


@cache
def cubin(arch="sm_90a"):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram("__global__ void first(int* x) { *x = 1; } __global__ void other() {}", "k", (), ())
    nvrtc.compileProgram(program, [f"--gpu-architecture={arch}"])
    return bytes(nvrtc.getCUBIN(program)) + b"\0"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(tmp_path / "mémoire"))
    monkeypatch.delenv("MLX_PTX_CACHE_DIR", raising=False)
    return tmp_path / "mémoire"


@pytest.fixture
def process(tmp_path):
    (path := tmp_path / "cubin").write_bytes(cubin())

    def process(source="", **keywords):
        finished = python(START + dedent(source) + "\nprint(json.dumps(finds()))", CUBIN=path, **keywords)
        assert not finished.stderr
        return json.loads(finished.stdout or "null")

    return process


def cut(fraction):
    return lambda path: os.truncate(path, int(path.stat().st_size * fraction))


def test_whole_kernels_are_kept_and_nothing_is_written_for_them(process, root):
    assert process(f"compiles('one'); compiles({LONG!r})") == [LONG, "one"]
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert process() == [LONG, "one"] and before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_kernels_that_are_cut_after_a_run_are_removed(process, root):
    damages = {"a.ptx": cut(0.5), "b.ptx": cut(0), "c.txt": cut(0.5), "d.txt": os.remove, f"{LONG}.ptx": cut(0.99)}
    process(f"[compiles(name.rpartition('.')[0]) for name in {[*damages, 'whole.']}]")
    [slot] = root.glob("mlx-*/*")
    for name, damage in damages.items():
        damage(slot / name)
    assert process() == ["whole"] and process("compiles('a')") == process() == ["a", "whole"]


def test_a_killed_process_leaves_what_it_finished(process):
    source = """
        for name in "abcdef":
            compiles(name)
        os.truncate(slot / "a.ptx", 1000), os.truncate(slot / "b.txt", 20), os.truncate(slot / "c.cu", 0)
        os.truncate(slot / "d.txt", 14), os.remove(slot / "d.cu")
        (slot / "e.ptx").write_bytes((code := (slot / "e.ptx").read_bytes())[:1000].ljust(len(code), bytes(1)))
        os.kill(os.getpid(), 9)
        """
    process(source, status=-signal.SIGKILL)
    assert process() == ["f"]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120a"])
def test_no_part_of_a_cubin_passes_for_the_whole(arch, tmp_path):
    (tmp_path / "k.txt").write_bytes(NAMES), (tmp_path / "k.cu").write_text("source")
    image = cubin(arch)
    for size in (*range(0, len(image), 97), len(image) - 1, len(image)):
        (tmp_path / "k.ptx").write_bytes(image[:size])
        assert bool(mlx_cache._whole(tmp_path)) == (size == len(image))


def test_a_child_sees_only_what_its_parent_has_finished(process, tmp_path):
    (child := tmp_path / "child.py").write_text(START + "assert finds() == ['done']; compiles('half'); compiles('own')")
    source = f"""
        import subprocess
        compiles("done"), compiles("half"), os.truncate(slot / "half.ptx", 100)
        subprocess.run([sys.executable, {str(child)!r}], check=True)
        assert (slot / "half.ptx").stat().st_size == 100
        """
    assert process(source) == ["done", "half"] and process() == ["done", "half", "own"]
    assert process("assert (slot / 'half.ptx').read_bytes() == (slot / 'done.ptx').read_bytes()")


def test_processes_at_once_never_share_a_folder(process, root, tmp_path):
    (started := tmp_path / "started").mkdir()
    source = f"""
        import time
        compiles(slot.name), pathlib.Path({str(started)!r}, slot.name).touch(exist_ok=False)
        for _ in range(6000):
            time.sleep(0.01 * (len(os.listdir({str(started)!r})) < 4))
        """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(process, [source] * 4))
    assert len(process()) == 4 == len(list(root.glob("mlx-*/*")))


def test_a_copy_that_is_read_only_is_used(process, root, tmp_path, monkeypatch):
    """Permissions would not stop root, so the refusal is the file system's."""
    process("compiles('one'); compiles('cut')")
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    cut(0.5)(damaged := next(copy.rglob("cut.ptx")))
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(copy))

    def refusing(function):
        def refuse(path, *args, **kwargs):
            if Path(path).is_relative_to(copy):
                raise OSError(30, "Read-only file system")
            return function(path, *args, **kwargs)

        return refuse

    for name in ("open", "link"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    slot = mlx_cache.folder(PACKAGES, [Gpu(90, 1, 1)])
    assert not slot.is_relative_to(copy) and damaged.exists()
    assert {path.name: path.read_bytes() for path in slot.glob("*.ptx")} == {"one.ptx": cubin()}


def test_the_folder_depends_on_what_its_code_does(root):
    builds = [PACKAGES, PACKAGES | {"mlx": "0.32.4"}, PACKAGES | {"nvidia-cuda-nvrtc": "13.5.79"}]
    builds.append({"mlx": "0.32.5", "mlx-cuda-12": "0.32.5", "nvidia-cuda-nvrtc-cu12": "12.9.86"})
    folders = {mlx_cache.folder(packages, [Gpu(arch, 1, 1)]).parent for packages in builds for arch in (80, 86)}
    assert len(folders) == 8 and mlx_cache.folder(PACKAGES | {"torch": "2"}, [Gpu(80, 2, 2)] * 2).parent in folders
    with pytest.warns(UserWarning, match="CUDA_VISIBLE_DEVICES"):
        assert not mlx_cache.folder(PACKAGES, [Gpu(80, 1, 1), Gpu(86, 1, 1)]).is_relative_to(root)


def test_a_folder_that_others_can_write_to_is_not_used(root):
    root.mkdir(), root.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert not mlx_cache.folder(PACKAGES, [Gpu(80, 1, 1)]).is_relative_to(root)


def test_mlx_s_variables_are_defaults_only(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MLX_ENABLE_TF32": "1", "MLX_PTX_CACHE_DIR": "mine"})
    assert environment.defaults(PACKAGES, Driver((13, 0), ())) == {"MLX_ENABLE_CACHE_THRASHING_CHECK": "0"}


@pytest.mark.gpu
def test_mlx_loads_what_is_whole_and_compiles_what_is_not(root):
    def run():
        source = "import mlx.core as mx; print(mx.compile(lambda x: abs(x) * x + 1)(mx.arange(4.0)).tolist())"
        assert python(source, EDGE0_BACKEND="cuda").stdout == "[1.0, 2.0, 5.0, 10.0]\n"
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in root.glob("mlx-*/*/*.[pt][tx][xt]")}

    first = run()
    assert len(first) >= 2 and run() == first
    for path in first:
        cut(0.5)(path)
        assert run()[path][0] == first[path][0]
