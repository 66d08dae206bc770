"""Compiling from several threads, and ``EDGE0_DUMP``."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import python

import backend_cuda
from backend_cuda.runtime import jit

SOURCE = """#include "reduce.cuh"
#line 100 "elsewhere"
extern "C" __global__ void KERNEL(float* out) {
if (out[0] > 0) {
out[1] = warp_reduce(out[2], Sum{});
}
}"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(tmp_path / "cache"))
    backend_cuda.reset_stats()


def test_threads_compile_each_kernel_once():
    sources = [SOURCE.replace("out[1]", f"out[{i % 2 + 3}]") for i in range(8)]
    with ThreadPoolExecutor(8) as threads:
        images = list(threads.map(lambda source: jit.build("sum", source, 75), sources))
    assert images == images[:2] * 4 and images[0] != images[1]
    assert backend_cuda.stats()["cache"] == {"compiles": 2, "hits": 6}


def test_threads_may_be_the_first_to_load_nvrtc():
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        from backend_cuda.runtime import jit
        print(len(set(ThreadPoolExecutor(4).map(lambda i: jit.build(f"sum{{i}}", {SOURCE!r}, 75), range(4)))))
    """
    assert python(code).stdout.split() == ["4"]


def test_a_dump_is_indented_and_has_the_lines_that_the_image_names(tmp_path, monkeypatch):
    plain = jit.build("sum", SOURCE, 75, ptx=True)
    monkeypatch.setenv("EDGE0_DUMP", str(folder := tmp_path / "new folder"))
    image = jit.build("sum", SOURCE, 75, ptx=True)
    assert image.entry == plain.entry and b".loc" not in plain.code.replace(b".local", b"")
    [file] = folder.iterdir()
    assert file.name == f"{plain.entry}.cu"

    text = image.code.decode()
    files = {number: Path(path) for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', text)}
    places = re.findall(r"\.loc\s+(\d+) (\d+)", text)
    lines = {files[number].read_text().splitlines()[int(line) - 1] for number, line in places}
    assert set(files.values()) >= {file, jit.KERNELS.resolve() / "reduce.cuh"}
    assert "    out[1] = warp_reduce(out[2], Sum{});" in lines and any("__shfl_xor_sync" in line for line in lines)

    file.unlink()
    backend_cuda.reset_stats()
    assert jit.build("sum", SOURCE, 75, ptx=True) == image
    assert file.exists() and backend_cuda.stats()["cache"] == {"hits": 1}


def test_a_kernel_that_does_not_compile_is_dumped_and_fails_as_usual(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE0_DUMP", str(tmp_path / "dump"))
    with pytest.raises(jit.CompileError, match=r"elsewhere\(102\)"):
        jit.build("bad", SOURCE.replace("out[2]", "nonsense"), 75)
    assert "nonsense" in next((tmp_path / "dump").iterdir()).read_text()


def test_a_dump_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGE0_DUMP", str(tmp_path / "file"))
    with pytest.raises(backend_cuda.BackendError, match=r"EDGE0_DUMP is .*file, where no file can be written"):
        jit.build("sum", SOURCE, 75)
