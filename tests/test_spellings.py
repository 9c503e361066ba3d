"""Each case, respelt with one-line suites, `;` and `from` imports, gets the same line and a fix."""

import ast
import random
import re

import pytest

from . import sweep
from .notebooks import read_case
from .test_fixes import EXPECTED

SIMPLE = re.compile(
    r"(?!(?:if|elif|else|for|while|with|try|except|finally|def|class|import|from)\b|@|#)\S"
)
OPENS = re.compile(r"(?:if|elif|else|for|while|with|def)\b[^#]*:$")


def indent(line):
    return len(line) - len(line.lstrip())


def respelt(cell, draw):
    """The cell, and for each of its old line numbers the new one."""
    lines, tree = cell.split("\n"), ast.parse(cell)
    whole = {
        n.lineno for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno == n.end_lineno
    }
    out, places = [], {}
    can_join = False
    for number, line in enumerate(lines, 1):
        is_simple = number in whole and bool(SIMPLE.match(line.lstrip())) and "#" not in line
        following = next((one for one in lines[number:] if one.strip()), "")
        if (
            is_simple
            and out
            and OPENS.match(out[-1].lstrip())
            and indent(following) < indent(line) > indent(out[-1])
        ):
            out[-1], can_join = f"{out[-1]} {line.strip()}", False
        elif is_simple and can_join and indent(line) == indent(out[-1]) and draw.random() < 0.6:
            out[-1] += f"; {line.strip()}"
        else:
            out.append(line)
            can_join = is_simple
        places[number] = len(out)
    return "\n".join(out), places


def with_from_imports(cells):
    text = "\n".join(cells)
    for module, short in (("torch.nn.functional", "F"), ("torch.nn", "nn"), ("torch", "torch")):
        for name in set(re.findall(rf"(?<![\w.]){short}\.(\w+)\(", text)):
            if not re.search(rf"(?<![\w.]){name}\b", text) and not hasattr(
                __import__("builtins"), name
            ):
                cells = [
                    re.sub(rf"(?<![\w.]){short}\.{name}\(", f"{name}(", cell) for cell in cells
                ]
                yield f"from {module} import {name}", cells


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sampled(4)
def test_the_same_line_and_a_fix_that_works(name):
    case, draw = read_case(name), random.Random(name)
    imports, cells = ["pass"], case.cells
    for line, cells in with_from_imports(case.cells):  # noqa: B007, B020
        imports.append(line)
    cells, places = zip(*(respelt(cell, draw) for cell in cells), strict=True)
    cells = ["\n".join(imports), *cells[:-1], "%%autograd_check\n" * (not case.raises) + cells[-1]]
    run = sweep.play(cells, {})
    finding = run.report["findings"][0]
    frame = [f for f in finding["culprit"]["frames"] if f["cell"]][-1]
    shift = not case.raises and frame["cell"] == len(cells)
    wanted = {(cell + 2, places[cell][line]) for cell, line in case.marks["culprit"]}
    assert (frame["cell"], frame["line"] - shift) in wanted, run.printed
    assert finding["fixes"] and finding["fixes"][0]["grade"] != "untried", "\n".join(
        [*cells, run.printed]
    )
    for edit in finding["fixes"][0]["edits"]:
        cells[edit["cell"] - 1] = edit["source"]
    repaired = sweep.play(cells, {"try_fixes": False})
    assert repaired.error is None and not (repaired.report or {}).get("findings"), repaired.printed
