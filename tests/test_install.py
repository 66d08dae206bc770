"""The package works however it is installed. Each environment borrows its dependencies from this one."""

import shutil
import sys
import sysconfig
import venv
import zipfile
from importlib import util
from pathlib import Path

import pytest
from processes import run

ROOT = Path(__file__).parents[1]
SOURCES = ("backend_cuda", "shims", "pyproject.toml", "README.md", "LICENSE")
PROVE = """
import mlx.nn as nn, mlx.core as mx, backend_cuda, edge0_cuda_shims
from backend_cuda.parity.recording import SHIPPED, read
from backend_cuda.runtime.jit import expand
mx.eval(nn.QuantizedLinear(64, 8)(mx.ones(64)))
assert backend_cuda.stats()["reference"] and read(SHIPPED).cases and "KERNEL" in expand('#include "gemm/gemv.cu"')
print(backend_cuda.__file__, edge0_cuda_shims.__file__, sep="\\n")
"""
pytestmark = pytest.mark.skipif(
    not all(map(util.find_spec, ("pip", "build", "hatchling", "editables"))), reason="needs the extra 'dev'"
)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install") / "checkout"
    shutil.copytree(
        ROOT, folder, ignore=lambda at, names: set(names) - set(SOURCES) if at == str(ROOT) else ["__pycache__"]
    )
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    """Built from the source distribution, so that one is whole too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", checkout.parent / "dist", checkout)
    return next((checkout.parent / "dist").glob("*.whl"))


def test_the_wheel_holds_every_source_under_names_of_its_own(wheel, checkout):
    names = set(zipfile.ZipFile(wheel).namelist())
    tops = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"backend_cuda", "edge0_cuda_shims", "edge0_cuda.pth"}
    assert names >= {str(path.relative_to(checkout)) for path in checkout.glob("backend_cuda/**/*.*")}


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "test"]):
        run("git", *identity, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_installing_and_removing(way, checkout, tmp_path, request):
    home = tmp_path / "mon environnement é"
    venv.create(home, symlinks=True)
    python, site = home / "bin/python", Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Python runs no .pth file from a folder that is added this way, so only the new installation can hook MLX.
    (site / "zz_borrowed.pth").write_text("\n".join({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}))
    if way == "wheel":
        what = [request.getfixturevalue("wheel")]
    else:
        what = [git_url(checkout)] if way == "git" else ["--editable", checkout]
    options = (
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-cache-dir",
        "--no-compile",
        "--ignore-installed",
    )
    run(python, "-m", "pip", "install", *options, *what, cwd=tmp_path)

    files = run(python, "-c", PROVE, cwd=tmp_path, EDGE0_BACKEND="cpu").stdout.splitlines()
    assert [Path(each).is_relative_to(checkout if way == "editable" else site) for each in files] == [True, True]
    assert "doctor" in run(home / "bin/edge0-cuda", "--help", cwd=tmp_path).stdout

    run(python, "-m", "pip", "uninstall", "--yes", "edge0-cuda", cwd=tmp_path)
    process = run(python, "-c", "import sys; print('edge0_cuda_shims' in sys.modules)", EDGE0_BACKEND="cpu")
    assert (process.stdout, process.stderr) == ("False\n", "")
