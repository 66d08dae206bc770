"""Turn CUDA C++ into a loadable image with CuPy's NVRTC binding, which needs no driver."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from backend_cuda.runtime import cache as disk
from backend_cuda.runtime import fatbin

KERNELS = Path(__file__).parent.parent / "kernels"
_INCLUDE = re.compile(r'^#include "([\w/]+\.cuh?)"$', re.MULTILINE)
_OLDEST_PTX = {12: b"8.4", 13: b"9.0"}
"""By CUDA's major version, the newest PTX that its oldest supported driver reads."""
_BLACKWELL = 100


class CompileError(RuntimeError):
    """NVRTC rejected a kernel. The message is its log."""


@dataclass(frozen=True)
class Image:
    """A compressed cubin or PTX text, and the name of the kernel in it."""

    entry: str
    code: bytes


def expand(source: str, skip: tuple[str, ...] = ()) -> str:
    """Inline each file of ``kernels/`` that ``source`` includes, once, so that the text alone keys the cache."""
    seen = set(skip)

    def inline(text: str, name: str) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[1] in seen:
                return ""
            seen.add(match[1])
            line = text.count("\n", 0, match.end()) + 2
            return f'#line 1 "{match[1]}"\n{inline(_read(match[1]), match[1])}\n#line {line} "{name}"'

        return _INCLUDE.sub(replace, text)

    return inline(source, "generated")


def build(label: str, source: str, arch: int, *, ptx: bool = False) -> Image:
    """Compile ``source``, whose kernel is named ``KERNEL``, or load it from the cache."""
    from cupy_backends.cuda.libs import nvrtc

    known = max(each for each in architectures() if each <= arch)
    ptx = ptx or known != arch
    text = expand(source)
    machine = f"compute_{known}" if ptx else "sm_90a" if known == 90 else f"sm_{known}"  # 90a adds the wide MMA.
    options = ["--std=c++17", "-default-device", f"--gpu-architecture={machine}"]
    digest = hashlib.sha256(
        repr((text, options, nvrtc.getVersion(), _OLDEST_PTX if ptx else "fatbin")).encode()
    ).hexdigest()
    entry = re.sub(r"\W", "_", label, flags=re.ASCII)[:60] + "_" + digest[:24]

    def run() -> bytes:
        program = nvrtc.createProgram(text, "generated", (), ())
        try:
            nvrtc.compileProgram(program, [*options, f"-DKERNEL={entry}"])
            # CuPy drops the last byte of either, which is a zero.
            code = bytes((nvrtc.getPTX if ptx else nvrtc.getCUBIN)(program)) + b"\0"
            return (
                _for_any_driver(code, known, nvrtc.getVersion()[0])
                if ptx
                else fatbin.compress(code, machine.removeprefix("sm_"))
            )
        except nvrtc.NVRTCError:
            raise CompileError(f"[{label}] {nvrtc.getProgramLog(program)}") from None
        finally:
            nvrtc.destroyProgram(program)

    return Image(entry, disk.fetch(entry, run))


def architectures() -> tuple[int, ...]:
    """Return the GPUs that NVRTC knows."""
    from cupy_backends.cuda.libs import nvrtc

    return tuple(nvrtc.getSupportedArchs())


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
