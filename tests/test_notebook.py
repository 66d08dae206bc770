"""Execute the notebook's cells. They are plain Python, so this needs no Jupyter."""

import json
import linecache
from importlib import util
from pathlib import Path

import pytest
from processes import environment, run
from tiny_checkpoint import write_tiny_checkpoint

from backend_cuda.synthetic.edge0 import write_checkpoint

ROOT = Path(__file__).parents[1]
NOTEBOOK = json.loads((ROOT / "notebooks/colab_t4.ipynb").read_text(encoding="utf-8"))
CELLS = [cell["source"] for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
SETUP = CELLS[:3]


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def execute(cells, backend="cpu", scope=None, **settings):
        settings = {"SOURCE": ROOT, "INSTALL": 0} | settings
        variables = {f"EDGE0_NOTEBOOK_{name}": value for name, value in settings.items()}
        for name, value in environment(EDGE0_BACKEND=backend, **variables).items():
            monkeypatch.setenv(name, value)
        scope = {} if scope is None else scope
        for lines in cells:
            name = f"<cell {CELLS.index(lines)}>"
            monkeypatch.setitem(linecache.cache, name, (0, None, lines, name))  # As IPython does, for inspect.
            exec(compile("".join(lines), name, "exec"), scope)
        return scope

    return execute


@pytest.fixture
def pyplot(monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt

    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())
    yield plt
    plt.close("all")


def labels(scope):
    return [text.get_text() for panel in scope["panels"] for text in panel.texts]


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_cell(name, execute, pyplot, tmp_path, capsys):
    has_edge0 = util.find_spec("edge0")
    scope = execute(
        CELLS,
        name,
        MODEL=write_tiny_checkpoint(tmp_path / "mon 'modèle'"),
        EDGE0_MODEL=write_checkpoint(tmp_path / "edge0", "8b", "small", 0) if has_edge0 else "absent",
        LARGE_MODEL=write_checkpoint(tmp_path / "large", "35b", "small", 0) if has_edge0 else "absent",
        PARITY_CASES="4bit-g64 bfloat16",
    )
    print(out := capsys.readouterr().out)
    assert f"cases passed: the {name} backend" in out and f"The {name} backend ran" in out
    assert ("applied=" if has_edge0 else "Edge0 is not installed") in out and "Both runs gave the same" in out
    assert ("33 heads" if has_edge0 else "Skipped") in out
    assert scope["stats"]["kernels" if name == "cuda" else "reference"]
    assert len(labels(scope)) == 4 and "failed" not in labels(scope)[1::2]
    assert name == "cuda" or scope["stock"]


def _crash_without_the_backend(name):
    import os

    if os.environ["EDGE0_BACKEND"] == "mlx":
        os._exit(134)
    return {"Prompt": 1200, "Generation": 30}


def test_the_chart_survives_stock_mlx_crashing(execute, pyplot, capsys):
    scope = execute(SETUP)
    call = scope["call"]
    scope["call"] = lambda _, *arguments, **options: call(_crash_without_the_backend, *arguments, **options)
    assert labels(execute(CELLS[-2:], scope=scope)) == ["failed", "1,200", "failed", "30"]
    assert "Stock MLX cannot run this model" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "advice"),
    [(" ", "Set SOURCE"), ("/no/such folder", "Mend SOURCE"), ("file:///no/such", "Check the URL")],
)
def test_a_bad_source_is_explained(execute, source, advice):
    with pytest.raises(Exception, match=advice):
        execute(SETUP, SOURCE=source)


def test_a_runtime_without_a_gpu_is_explained_before_any_download(execute, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(Exception, match="Change runtime type"):
        execute(SETUP, "cuda", INSTALL=1)


def test_a_git_url_is_cloned_and_installed_even_if_edge0_is_not(execute, tmp_path, capsys):
    (origin := tmp_path / "origin/backend_cuda").mkdir(parents=True)
    (origin / "__init__.py").touch()
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "test"]):
        run("git", *identity, *command, cwd=origin.parent)
    scope = execute(SETUP[:2], SOURCE=f"git+{origin.parent.as_uri()}", INSTALL=1)
    real, installs = scope["run"], []

    def offline(*command, advice):
        if "pip" not in command:
            return real(*command, advice=advice)
        installs.append(command)
        if "--no-deps" in command:
            raise scope["StepError"](advice)

    scope["run"] = offline
    execute(SETUP[2:], scope=scope)
    assert f"{scope['checkout']}[cpu]" in installs[0] and scope["PYTHON"].exists()
    assert "will run an example model instead" in capsys.readouterr().out
