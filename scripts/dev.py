"""Sets up a virtual environment in the checkout, then runs one task in it.

python scripts/dev.py tour                  open the tour in JupyterLab
python scripts/dev.py test [PYTEST ARGS]    the tests
python scripts/dev.py test -m quick         those that take under a minute together
python scripts/dev.py lint                  ruff, mypy and the layers of imports
python scripts/dev.py test-colab [ARGS]     the tests on Colab's Python and Jupyter stack; needs micromamba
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
COLAB = "3.13", "2.10"
"""Colab's Python, and the nearest release to its torch, 2.11, that conda-forge builds for the CPU."""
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


def environment(name: str, extra: str) -> Path:
    """The Python of an environment, which is installed anew whenever the requirements change."""
    folder = ROOT / name
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, wanted = folder / "installed.txt", f"{[TORCH]}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {name}", flush=True)
        run(sys.executable, "-m", "venv", folder)
        run(interpreter, *INSTALL, TORCH, "--editable", f".[{extra}]")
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


def conda_environment(name: str, python: str, release: str, requirements: list[str]) -> Path:
    """The Python of an environment with conda-forge's CPU build of a release of torch."""
    if not shutil.which("micromamba"):
        sys.exit("This needs micromamba on PATH.")
    folder = ROOT / name
    interpreter = folder / ("python.exe" if os.name == "nt" else "bin/python")
    packages = [f"python={python}", f"pytorch={release}.*=cpu*", "pip", "numpy"]
    stamp = folder / "installed.txt"
    wanted = f"{packages}{requirements}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing into {name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        run(
            "micromamba", "create", "--quiet", "--yes", "-p", folder, "-c", "conda-forge", *packages
        )
        run(interpreter, *INSTALL, *requirements)
        stamp.write_text(wanted)
    return interpreter


def sweep_on(release: str) -> int:
    name, requirements = f".venv-torch-{release}", ["nbformat", "--editable", "."]
    python = conda_environment(name, PYTHON_FOR_TORCH[release], release, requirements)
    return subprocess.run([python, "-m", "tests.sweep", "--core"], cwd=ROOT).returncode


def main(task: str = "", *arguments: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # see INSTALL
    if task == "tour":
        python = environment(".venv-tour", "tour")
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        run(python, "-m", "jupyterlab", *as_root, *arguments, "example_notebooks/tour.ipynb")
    elif task == "test":
        python = environment(".venv", "dev")
        if not (shutil.which("chromium") or shutil.which("chromium-browser")):
            # Without a browser, the tests that need one are skipped, and pytest says so.
            subprocess.run([python, "-m", "playwright", "install", "chromium"], capture_output=True)
        pytest(python, *arguments)
    elif task == "lint":
        python = environment(".venv", "dev")
        for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
            run(python, "-m", *tool)
        run(python.with_name("lint-imports"), "--no-cache")
    elif task == "test-colab":
        python = conda_environment(".venv-colab", *COLAB, [*OLD_IPYTHON, "--editable", ".[test]"])
        pytest(python, *CORE_ONLY, *arguments)
    elif task == "test-versions":
        releases = arguments or tuple(PYTHON_FOR_TORCH)
        if not set(releases) <= set(PYTHON_FOR_TORCH):
            sys.exit(f"This knows torch {', '.join(PYTHON_FOR_TORCH)}.")
        sys.exit(max(map(sweep_on, releases)))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
