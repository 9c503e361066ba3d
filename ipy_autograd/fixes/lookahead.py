"""Lets a trial see later iterations, by leaving out the reporting at which it had to end.

Nothing more is allowed to run than before: a progress bar gives way to what it wraps, and a bare
call such as `wandb.log(...)` is not made.
"""

from __future__ import annotations

import ast
import dataclasses
import re

from ..code import syntax
from ..code.source import Unit
from ..libraries import tqdm
from ..report import Frame

_MATTERS = re.compile(r"backward|step|zero_grad|fit|train|eval|append|extend|\w+_|set_\w*grad\w*")


def without_reporting(unit: Unit, frame: Frame, bars: set[str]) -> Unit | None:
    """The unit, line for line, without the call at a frame. `bars` are variables that hold one."""
    path = syntax.path_to(unit.tree, frame.line) if unit.tree else []
    if not path or unit.line(frame.line) != frame.source:
        return None
    statement = path[-1]
    if isinstance(statement, ast.For):
        for node in ast.walk(statement.iter):
            if isinstance(node, ast.expr) and (plain := tqdm.without_bar(node, bars)):
                return _replaced(unit, node, plain)
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and not _MATTERS.fullmatch(syntax.callee(call)):
        return _replaced(unit, call, "None")
    return None


def _replaced(unit: Unit, node: ast.expr, code: str) -> Unit | None:
    first, start, last, end = unit.span_of(node)
    lines = unit.text.split("\n")
    padding = "\n" * (last - first)
    lines[first - 1 : last] = [
        f"{lines[first - 1][:start]}({code}{padding}){lines[last - 1][end:]}"
    ]
    result = dataclasses.replace(unit, text="\n".join(lines))
    return result if result.tree else None
