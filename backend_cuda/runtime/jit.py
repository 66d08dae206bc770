"""Turn CUDA C++ into a loadable image with CuPy's NVRTC binding, which needs no driver."""

import hashlib
import json
import os
import re
import threading
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from backend_cuda.runtime import cache as disk
from backend_cuda.runtime import dump, fatbin
from backend_cuda.runtime.progress import waiting

KERNELS = Path(__file__).parent.parent / "kernels"
_INCLUDE = re.compile(r'^#include "([\w/]+\.cuh?)"$', re.MULTILINE)
_OLDEST_PTX = {12: b"8.4", 13: b"9.0"}
"""By CUDA's major version, the newest PTX that its oldest supported driver reads."""
_BLACKWELL = 100

_lock = threading.Lock()
_entry_locks = WeakValueDictionary[str, Any]()


class CompileError(RuntimeError):
    """NVRTC rejected a kernel. The message is its log."""


@dataclass(frozen=True)
class Image:
    """A compressed cubin or PTX text, and the name of the kernel in it."""

    entry: str
    code: bytes


class _Target(NamedTuple):
    arch: int
    ptx: bool

    @property
    def machine(self) -> str:
        if self.ptx:
            return f"compute_{self.arch}"
        return "sm_90a" if self.arch == 90 else f"sm_{self.arch}"  # 90a adds wgmma.

    @property
    def options(self) -> list[str]:
        return ["--std=c++17", "-default-device", f"--gpu-architecture={self.machine}"]


def expand(source: str, skip: tuple[str, ...] = (), path: Path | None = None) -> str:
    """Inline each file of ``kernels/`` that ``source`` includes, once, so that the text alone keys the cache.

    If the source lies at a ``path``, each line is marked with the full path of its file.
    """
    seen = set(skip)

    def inline(text: str, name: str) -> str:
        def replace(match: re.Match[str]) -> str:
            header = match[1]
            if header in seen:
                return ""
            seen.add(header)
            header_name = _quoted(KERNELS.resolve() / header if path else header)
            next_line = text.count("\n", 0, match.end()) + 2
            return f"#line 1 {header_name}\n{inline(_read(header), header_name)}\n#line {next_line} {name}"

        return _INCLUDE.sub(replace, text)

    if path:
        return f"#line 1 {_quoted(path)}\n{inline(source, _quoted(path))}"
    return inline(source, _quoted("generated"))


def build(label: str, source: str, arch: int, *, ptx: bool = False) -> Image:
    """Compile ``source``, whose kernel is named ``KERNEL``, or load it from the cache.

    Threads may call this at once. Different kernels then compile in parallel, and the same one only once.
    """
    entry, text, target = _prepare(label, source, arch, ptx)
    with _lock_for(entry):
        if dump.is_on():
            with suppress(CompileError):  # The plain build fails too, and names the lines as its caller expects.
                return _build_from_dump(label, entry, source, target)
        return Image(entry, disk.fetch(entry, lambda: _compile(label, entry, text, target)))


def uncached_entry(label: str, source: str, arch: int, *, ptx: bool = False) -> str | None:
    """Return the name that :func:`build` will give the kernel, unless it can load it from the cache."""
    entry = _prepare(label, source, arch, ptx)[0]
    return None if os.path.exists(disk.root() / disk.KERNELS / entry) else entry


def architectures() -> tuple[int, ...]:
    """Return the GPUs that NVRTC knows."""
    with _lock:  # CuPy loads NVRTC at its first call, and another thread must not find that half done.
        return tuple(_nvrtc().getSupportedArchs())


def _prepare(label: str, source: str, arch: int, ptx: bool) -> tuple[str, str, _Target]:
    known = max(each for each in architectures() if each <= arch)
    text, target = expand(source), _Target(known, ptx or known != arch)
    return re.sub(r"\W", "_", label, flags=re.ASCII)[:60] + "_" + _digest(text, target), text, target


def _nvrtc() -> Any:
    from cupy_backends.cuda.libs import nvrtc

    return nvrtc


def _lock_for(entry: str) -> AbstractContextManager[Any]:
    with _lock:
        return _entry_locks.setdefault(entry, threading.RLock())


def _digest(text: str, target: _Target) -> str:
    inputs = (text, target.options, _nvrtc().getVersion(), _OLDEST_PTX if target.ptx else "fatbin")
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def _build_from_dump(label: str, entry: str, source: str, target: _Target) -> Image:
    """The kernel keeps its name. Its image holds the file's path, so it has its own place in the cache."""
    source = dump.readable(source)
    text = expand(source, path=dump.write(entry, source))
    key = f"{entry}_lines_{_digest(text, target)}"
    return Image(entry, disk.fetch(key, lambda: _compile(label, entry, text, target, "--generate-line-info")))


def _compile(label: str, entry: str, text: str, target: _Target, *options: str) -> bytes:
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(text, "generated", (), ())
    try:
        with waiting("compiling kernels"):
            nvrtc.compileProgram(program, [*target.options, *options, f"-DKERNEL={entry}"])
        # CuPy drops the last byte of either, which is a zero.
        code = bytes(nvrtc.getPTX(program) if target.ptx else nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError:
        raise CompileError(f"[{label}] {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
    if target.ptx:
        return _for_any_driver(code, target.arch, nvrtc.getVersion()[0])
    with _lock:  # It loads its library at the first call, and takes milliseconds.
        return fatbin.compress(code, target.machine.removeprefix("sm_"))


def _quoted(name: str | Path) -> str:
    return json.dumps(str(name), ensure_ascii=False)


def _for_any_driver(ptx: bytes, arch: int, cuda: int) -> bytes:
    """NVRTC marks PTX with its own version, which an older driver refuses though the code uses nothing new.

    PTX for Blackwell and later keeps its mark. It goes to a GPU that NVRTC does not know, and so to a newer driver.
    """
    if arch >= _BLACKWELL or cuda not in _OLDEST_PTX:
        return ptx
    return re.sub(rb"(?m)^\.version .*$", b".version " + _OLDEST_PTX[cuda], ptx, count=1)


@cache
def _read(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")
