"""Sets up a virtual environment in the checkout, then runs one task in it.

python scripts/dev.py tour                  open the tour in JupyterLab
python scripts/dev.py test [PYTEST ARGS]    the tests
python scripts/dev.py test -m quick         those that take under a minute together
python scripts/dev.py lint                  ruff, mypy and the layers of imports
python scripts/dev.py test-colab [ARGS]     the tests on Colab's IPython, ipykernel and ipywidgets
python scripts/dev.py test-versions [N...]  the cases on each release of torch, or on these, as
                                            in 2.3 2.14; needs micromamba, and 1.5 GB for each
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
OLD_IPYTHON = ["ipython==7.34.0", "ipykernel==6.17.1", "ipywidgets==7.7.1"]
PYTHON_FOR_TORCH = {
    "2.3": "3.10",
    **dict.fromkeys(("2.4", "2.5", "2.6", "2.7", "2.8", "2.9", "2.10", "2.12"), "3.11"),
    "2.13": "3.12",
    "2.14": "3.13",
}
"""The releases that conda-forge builds for the CPU, which takes a fraction of PyPI's download."""
INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile"]
"""Compiling every file takes minutes. Python compiles those that are imported, once."""
CORE_ONLY = ["-m", "not browser and not frameworks and not packaging"]


def run(*command: object) -> None:
    if status := subprocess.run([str(part) for part in command], cwd=ROOT).returncode:
        sys.exit(status)


def packages_of(python: Path) -> Path:
    ask = [str(python), "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    return Path(subprocess.check_output(ask, text=True).strip())


def environment(
    name: str, extra: str, pins: list[str], python: str = sys.executable, on: Path | None = None
) -> Path:
    """The Python of an environment, which is installed anew whenever the requirements change.

    It borrows what it does not pin from the environment of the Python `on`.
    """
    folder = ROOT / name
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = folder / "installed.txt", f"{pins}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {name}", flush=True)
        run(python, "-m", "venv", folder)
        if on is not None:
            (packages_of(interpreter) / "borrowed.pth").write_text(str(packages_of(on)))
        run(interpreter, *INSTALL, *pins, "--editable", f".[{extra}]")
        stamp.write_text(wanted)
    return interpreter


def pytest(python: Path, *arguments: str) -> None:
    run(
        python,
        "-m",
        "pytest",
        "-q",
        "-n2",
        "--dist=loadgroup",
        "--no-loadscope-reorder",
        *arguments,
    )


def sweep_on(release: str) -> int:
    folder = ROOT / f".venv-torch-{release}"
    python = folder / ("python.exe" if os.name == "nt" else "bin/python")
    if not (folder / "installed.txt").exists():
        packages = [
            f"python={PYTHON_FOR_TORCH[release]}",
            f"pytorch={release}.*=cpu*",
            "pip",
            "numpy",
        ]
        run(
            "micromamba", "create", "--quiet", "--yes", "-p", folder, "-c", "conda-forge", *packages
        )
        run(python, *INSTALL, "nbformat", "--editable", ".")
        (folder / "installed.txt").touch()
    return subprocess.run([python, "-m", "tests.sweep", "--core"], cwd=ROOT).returncode


def main(task: str = "", *arguments: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # see INSTALL
    if task == "tour":
        python = environment(".venv-tour", "tour", [TORCH])
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        run(python, "-m", "jupyterlab", *as_root, *arguments, "example_notebooks/tour.ipynb")
    elif task == "test":
        python = environment(".venv", "dev", [TORCH])
        if not (shutil.which("chromium") or shutil.which("chromium-browser")):
            # Without a browser, the tests that need one are skipped, and pytest says so.
            subprocess.run([python, "-m", "playwright", "install", "chromium"], capture_output=True)
        pytest(python, *arguments)
    elif task == "lint":
        python = environment(".venv", "dev", [TORCH])
        for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
            run(python, "-m", *tool)
        run(python.with_name("lint-imports"), "--no-cache")
    elif task == "test-colab":
        base = environment(".venv", "dev", [TORCH])
        python = environment(".venv-colab", "test", [TORCH, *OLD_IPYTHON], on=base)
        pytest(python, *CORE_ONLY, *arguments)
    elif task == "test-versions":
        releases = arguments or tuple(PYTHON_FOR_TORCH)
        if not shutil.which("micromamba") or not set(releases) <= set(PYTHON_FOR_TORCH):
            sys.exit(
                f"This needs micromamba on PATH, and knows torch {', '.join(PYTHON_FOR_TORCH)}."
            )
        sys.exit(max(map(sweep_on, releases)))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
