import io
import sys
import threading

import pytest

from backend_cuda.runtime import jit, progress
from backend_cuda.runtime.progress import waiting

ERASE = "\x1b[K"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


@pytest.fixture
def attach(monkeypatch):
    def attach(stream, patience):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "PATIENCE", patience)
        monkeypatch.setattr(progress, "_line", progress._Line())
        monkeypatch.setenv("TERM", "xterm")
        return stream

    return attach


def test_a_long_wait_shows_one_line_and_clears_it(attach):
    terminal = attach(Terminal(), 0.05)
    with pytest.raises(KeyError), waiting("tracing the model"):
        assert terminal.written.wait(60)
        raise KeyError
    text = terminal.getvalue()
    assert "edge0-cuda: tracing the model" in text and text.endswith(ERASE) and not {"\n", "\r"} & set(text)


@pytest.mark.parametrize(("stream", "patience"), [(Terminal, 1000), (io.StringIO, 0)])
def test_a_short_wait_or_a_pipe_gets_nothing(attach, stream, patience):
    stderr = attach(stream(), patience)
    with waiting("tracing the model"):
        pass
    assert not stderr.getvalue()


def test_a_compile_inside_another_wait_shares_its_line(attach, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE0_CACHE_DIR", str(tmp_path))
    terminal = attach(Terminal(), 0)
    with waiting("tracing the model"):
        jit.build("nothing", 'extern "C" __global__ void KERNEL() {}', 90)
        assert "compiling kernels" in terminal.getvalue() and not terminal.getvalue().endswith(ERASE)
    assert terminal.getvalue().endswith(ERASE)
