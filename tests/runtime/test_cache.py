"""The on-disk store of compiled kernels."""

import errno
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from processes import python

import backend_cuda
from backend_cuda.runtime import cache, jit

SOURCE = 'extern "C" __global__ void KERNEL(float* out) { out[0] = 1; }'


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(tmp_path / "mémoire cache"))
    backend_cuda.reset_stats()
    return tmp_path / "mémoire cache"


def never():
    raise AssertionError("a stored entry was built again")


def test_a_second_process_compiles_nothing():
    pytest.importorskip("cupy_backends")
    image = jit.build("one", SOURCE, 75)
    source = f"""
        import backend_cuda
        from backend_cuda.runtime import jit
        print(jit.build("one", {SOURCE!r}, 75).code.hex(), backend_cuda.stats()["cache"])
        """
    assert python(source).stdout == f"{image.code.hex()} {{'hits': 1}}\n"


def test_source_and_architecture_are_in_the_key():
    pytest.importorskip("cupy_backends")
    variants = [(SOURCE, 75, False), (SOURCE, 75, True), (SOURCE, 80, False), (SOURCE.replace("1", "2"), 75, False)]
    assert len({jit.build("one", text, arch, ptx=ptx).entry for text, arch, ptx in variants}) == 4
    assert backend_cuda.stats()["cache"] == {"compiles": 4}


def test_ptx_asks_for_no_more_than_the_oldest_driver_reads():
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    oldest = {12: b"8.4", 13: b"9.0"}[nvrtc.getVersion()[0]]
    assert b"\n.version " + oldest + b"\n.target sm_75\n" in jit.build("one", SOURCE, 75, ptx=True).code


def test_a_failed_compile_is_not_stored(root):
    pytest.importorskip("cupy_backends")
    with pytest.raises(jit.CompileError, match="nonsense"):
        jit.build("bad", "nonsense", 75)
    assert not list((root / "kernels").iterdir())


def test_eight_processes_at_once(root, tmp_path):
    """All eight are building one entry before any stores it. Then they race through forty more."""
    (started := tmp_path / "started").mkdir()
    source = f"""
        import os, time, warnings
        from backend_cuda.runtime import cache

        def together():
            open(os.path.join({str(started)!r}, str(os.getpid())), "w").close()
            for _ in range(6000):
                if len(os.listdir({str(started)!r})) == 8:
                    return b"first"
                time.sleep(0.01)

        warnings.simplefilter("error")
        assert cache.fetch("first", together) == b"first"
        for i in range(40):
            assert cache.fetch(str(i), lambda: bytes([i]) * 200_000) == bytes([i]) * 200_000
        """
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(python, [source] * 8))
    assert len(list((root / "kernels").iterdir())) == 41
    assert all(cache.fetch(str(i), never) == bytes([i]) * 200_000 for i in range(40))


@pytest.mark.parametrize("moment", ["compiling", "writing", "publishing"])
def test_a_kill_leaves_no_entry_and_no_lock(root, moment):
    source = f"""
        import os, pathlib, signal
        from backend_cuda.runtime import cache

        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        if {moment!r} == "writing":
            pathlib.Path.write_bytes = lambda path, data: die(path.open("wb", 0).write(data[:40]))
        pathlib.Path.replace = die
        cache.fetch("key", die if {moment!r} == "compiling" else lambda: b"killed" * 100)
        """
    python(source, status=-signal.SIGKILL)
    assert not (root / "kernels/key").exists()
    assert cache.fetch("key", lambda: b"code") == cache.fetch("key", never) == b"code"


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: b"",
        lambda d: d[:20],
        lambda d: d[:-1],
        lambda d: d + b"\0",
        lambda d: d[:-1] + b"?",
        lambda d: bytes(len(d)),
    ],
    ids=["empty", "cut-in-checksum", "cut-in-code", "longer", "changed", "zeroed"],
)
def test_a_damaged_entry_is_built_again_and_mended(root, damage):
    cache.fetch("key", lambda: b"code")
    entry = root / "kernels/key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", lambda: b"code") == cache.fetch("key", never) == b"code"
    assert backend_cuda.stats()["cache"] == {"compiles": 2, "hits": 1}


def test_a_read_only_cache_is_still_read():
    """Permissions would not stop root, so the refusal is the file system's."""
    cache.fetch("old", lambda: b"old")
    with mock.patch("os.mkdir", side_effect=OSError(errno.EROFS, "Read-only file system")):
        assert cache.fetch("old", never) == b"old"
        with pytest.warns(UserWarning, match="Read-only file system.*EDGE0_CACHE_DIR"):
            assert cache.fetch("new", lambda: b"new") == b"new"


def test_a_full_disk_warns_once_and_leaves_nothing(root):
    source = """
        import resource
        from backend_cuda.runtime import cache
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for key in "abc":
            assert cache.fetch(key, lambda: bytes(5000)) == bytes(5000)
        """
    assert python(source).stderr.count("cannot cache kernels") == 1
    assert not list((root / "kernels").iterdir())


def test_a_file_in_place_of_the_folder_is_left_alone(root):
    root.write_text("mine")
    with pytest.warns(UserWarning, match="EDGE0_CACHE_DIR"):
        assert cache.fetch("key", lambda: b"code") == b"code"
    assert root.read_text() == "mine"


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.parametrize("folder", ["", "kernels"])
def test_code_is_not_taken_from_a_folder_that_others_can_write_to(root, folder, mode):
    cache.fetch("key", lambda: b"theirs")
    (root / folder).chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.fetch("key", lambda: b"ours") == b"ours"


def test_the_folders_are_private_whatever_the_umask(root):
    python("import os; os.umask(0); from backend_cuda.runtime import cache; cache.fetch('key', bytes)")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (root, root / "kernels", root / "kernels/key")]
    assert modes == [0o700, 0o700, 0o644]


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    assert cache.root() == tmp_path / ".cache/edge0-cuda"
    os.environ["XDG_CACHE_HOME"] = "/xdg"
    assert str(cache.root()) == "/xdg/edge0-cuda"
    os.environ["EDGE0_CACHE_DIR"] = "~/kernels"
    assert cache.root() == tmp_path / "kernels"
    os.environ["EDGE0_CACHE_DIR"] = "~nobody at all/kernels"
    with pytest.raises(backend_cuda.BackendError, match=r"~nobody at all is no home folder.*EDGE0_CACHE_DIR"):
        cache.root()
