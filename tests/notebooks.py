"""The cases: notebooks in percent format whose true cause is marked (model-labelled)."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import nbformat

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
SILENT = {"clean", "silent-write", "missing-gradient", "optimizer-mismatch", "step-order"}
SILENT |= {"graph-retained", "no-update", "loss-misuse", "diverging"}


@dataclass
class Case:
    name: str
    kind: str
    needs: list
    cells: list
    marks: dict
    raises: bool


def read_case(name):
    head, *bodies = re.split(r"(?m)^# %%.*\n", (CASES / f"{name}.py").read_text())
    header = dict(re.findall(r"(?m)^# (\w+): (.*)", head))
    marks = {"culprit": set(), "origin": set()}
    for cell, body in enumerate(bodies):
        for number, line in enumerate(body.splitlines(), 1):
            for role in line.partition("#@")[2].split():
                marks[role].add((cell, number))
    cells = [re.sub(r"[ \t]*#@.*", "", body) for body in bodies]
    raises = header["kind"] not in SILENT and "silent" not in header
    return Case(name, header["kind"], header.get("needs", "").split(), cells, marks, raises)


def all_cases():
    return [read_case(path.stem) for path in sorted(CASES.glob("*.py"))]


def as_notebook(cells):
    """Every cell may fail without stopping the rest."""
    tags = {"tags": ["raises-exception"]}
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    made = [nbformat.v4.new_code_cell(cell.strip("\n"), metadata=tags) for cell in cells]
    return nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": kernel})


def in_step(code):
    """A cell with an in-place fault, in which no replay can leave `code` out."""
    body = f"{code}\ny = torch.ones(3, requires_grad=True).exp()"
    return f"if True:\n{textwrap.indent(body, '    ')}\ny += 1\ny.sum().backward()"
