"""An edit as the report gives it: its diff, how to find its cell, and a file's patch."""

from __future__ import annotations

import ast
import difflib
import os

from ..code import syntax
from ..code.source import Unit
from ..report import Edit

_CONTEXT = 3


def edit_of(old: Unit, new: Unit) -> Edit:
    if old.file is None:
        return Edit(old.cell, None, new.text, _diff(old, new), first_line(old))
    inside = os.path.abspath(old.file).startswith(os.getcwd() + os.sep)
    folder = "." if inside else os.path.dirname(old.file)
    code, patch = _changed_code(old, new), _patch(old.file, folder, old, new)
    return Edit(None, old.file, new.text, _diff(old, new), "", code, patch, folder)


def first_line(unit: Unit) -> str:
    lines = (line.strip() for line in unit.text.splitlines())
    return next((line for line in lines if line and not line.startswith("%%")), "")


def added_lines(old: Unit, new: Unit) -> set[str]:
    """Stripped, so a line that has only been indented or moved is not among them."""
    before, after = ({line.strip() for line in unit.text.splitlines()} for unit in (old, new))
    return after - before - {""}


def _diff(old: Unit, new: Unit) -> str:
    texts = old.text.splitlines(), new.text.splitlines()
    lines = list(difflib.unified_diff(*texts, lineterm="", n=_CONTEXT if old.file else 1))[2:]
    if len(lines) > 8 and not old.file:
        lines = list(difflib.unified_diff(*texts, lineterm="", n=0))[2:]
    where = f"cell {old.cell}" if old.file is None else old.file
    return "\n".join(f"{line} {where}" if line[:2] == "@@" else line for line in lines)


def _changes(old: Unit, new: Unit) -> list[tuple[int, int, int, int]]:
    matcher = difflib.SequenceMatcher(None, old.text.split("\n"), new.text.split("\n"), False)
    return [change[1:] for change in matcher.get_opcodes() if change[0] != "equal"]


def _changed_code(old: Unit, new: Unit) -> str:
    """Each function or top-level statement with a change, indented as it is in the file."""
    spans: dict[tuple[int, int], None] = {}
    for *_, first, last in _changes(old, new) if new.tree else ():
        for line in range(min(first + 1, max(last, 1)), max(last, 1) + 1):
            path = syntax.path_to(new.tree or ast.Module([], []), line)
            functions = [node for node in path if isinstance(node, syntax.SCOPES)]
            for node in (functions or path)[:1]:
                start = syntax.first_line(node)
                spans[start, node.end_lineno or start] = None
    lines = new.text.split("\n")
    return "\n\n".join("\n".join(lines[start - 1 : end]) for start, end in spans)


def _patch(path: str, folder: str, old: Unit, new: Unit) -> str:
    """From the file's own bytes, since git compares its line ends too."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            before = file.readlines()
    except (OSError, UnicodeError):
        return ""
    if "".join(line.rstrip("\r\n") + "\n" for line in before).lstrip("\ufeff") != old.text:
        return ""  # it has changed on disk
    after, lines = list(before), new.text.split("\n")
    ending = "\r\n" if before[0].endswith("\r\n") else "\n"
    for start, end, first, last in reversed(_changes(old, new)):
        if start and not after[start - 1].endswith("\n"):
            after[start - 1] += ending
        after[start:end] = [line + ending for line in lines[first:last]]
    name = os.path.relpath(path, folder).replace(os.sep, "/")
    tab = "\t" if " " in name else ""
    diff = difflib.unified_diff(before, after, f"a/{name}{tab}", f"b/{name}{tab}", n=_CONTEXT)
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in diff)
