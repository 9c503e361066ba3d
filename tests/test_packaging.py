"""A wheel and a git URL both install, and work outside the checkout."""

import subprocess
import sys

import pytest

from .notebooks import ROOT
from .test_scripts import BUG

pytestmark = pytest.mark.packaging


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("how", ["wheel", "git"])
@pytest.mark.sampled(2)
def test_install(tmp_path, monkeypatch, how):
    source = f"git+{ROOT.as_uri()}"
    if how == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT, check=True)
        (source,) = tmp_path.glob("*.whl")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path / "site-packages",
        source,
        check=True,
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    (tmp_path / "s.py").write_text("import ipy_autograd\nprint(ipy_autograd.__file__)\n" + BUG)
    done = python("-m", "ipy_autograd", "--report", "r.html", "s.py", cwd=tmp_path)
    assert done.stdout.startswith(str(tmp_path)) and "^ written here" in done.stderr
    assert "<svg" in (tmp_path / "r.html").read_text()
