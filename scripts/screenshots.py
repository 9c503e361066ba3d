"""Screenshots of the panel in real JupyterLab.

python -m scripts.screenshots                  the README's pictures, in docs/
python -m scripts.screenshots FOLDER CASE...   these cases of tests/cases, in both themes
"""

import sys
import tempfile
from pathlib import Path

import nbformat

from tests.frontend import Server, chromium, run_all, use_theme
from tests.notebooks import ROOT, read_case


def cells_of(name: str) -> list[str]:
    case = read_case(name)
    return [*case.cells[:-1], "%%autograd_check\n" * (not case.raises) + case.cells[-1]]


def shoot(notebooks: dict[str, list[str]], targets: dict[str, str]) -> None:
    """Each notebook shows one panel. `targets` gives, for each theme, a path with {} for its name."""
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, chromium() as browser:
        for name, (first, *rest) in notebooks.items():
            server.write(f"{name}.ipynb", ["%load_ext ipy_autograd\n" + first, *rest])
            page = server.open(browser, f"{name}.ipynb")
            run_all(page)
            for theme, target in targets.items():
                use_theme(page, theme)
                panel = page.locator(".ag-panel")
                panel.locator(".ag-row.ag-guilty").last.click()
                page.mouse.move(0, 0)
                panel.screenshot(path=target.format(name))
            page.context.close()


def readme_notebooks() -> dict[str, list[str]]:
    probed = nbformat.read(
        ROOT / "example_notebooks" / "language_model_sees_its_next_token.ipynb", 4
    )
    return {
        "panel": cells_of("time_stepping_reuses_graph"),
        "learning": cells_of("keras_port_keeps_its_softmax_layer"),
        "probe": [cell.source for cell in probed.cells if cell.cell_type == "code"][:3],
    }


if __name__ == "__main__":
    if len(sys.argv) == 1:
        shoot(readme_notebooks(), {"light": f"{ROOT}/docs/{{}}.png"})
    else:
        output = Path(sys.argv[1])
        cases = {name: cells_of(name) for name in sys.argv[2:]}
        shoot(cases, {theme: f"{output}/{{}}.{theme}.png" for theme in ("light", "dark")})
