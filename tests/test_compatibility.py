"""The script behind the compatibility page."""

import multiprocessing
import sys

import compatibility
from processes import TESTS, run


def test_a_crash_and_an_error_cost_only_their_own_result():
    results = compatibility.survey(eval, ["__import__('os')._exit(3)", "1 / 0", "{}"], processes=1, patience=600)
    failures = [each.get("failure") for each in results]
    assert failures == ["crashed with status 3", "ZeroDivisionError: division by zero", None]


def test_a_hang_is_ended():
    [result] = compatibility.survey(eval, ["__import__('time').sleep(600)"], processes=1, patience=0.5)
    assert result["failure"] == "no result in 0.5 s"
    assert not multiprocessing.active_children()


def test_the_page(tmp_path):
    command = [sys.executable, TESTS / "compatibility.py", tmp_path / "results", tmp_path / "page", "--processes", 1]
    run(*command, "--only", "llama", "dbrx", "absent", EDGE0_BACKEND="cpu")
    page = (tmp_path / "page").read_text()
    assert "Of 3 [mlx-lm](#mlx-lm) architectures, 2 run, 2 match the CPU.\n2 get the compiled step" in page
    assert "| `llama` | yes | yes | yes | yes |" in page
    assert "| `absent` | no | | | | ModuleNotFoundError" in page
    (tmp_path / "page").unlink()
    run(*command, "--only")
    assert (tmp_path / "page").read_text() == page
