"""An edit as the report gives it: its diff, how to find its cell, and a file's patch."""

from __future__ import annotations

import ast
import difflib
import os

from ... import file_edits
from ...code import syntax
from ...code.source import Unit, line_changes
from ...report import Edit

_CONTEXT = 3


def edit_of(old: Unit, new: Unit) -> Edit:
    if old.file is None:
        return Edit(old.cell, None, new.text, _diff(old, new), first_line(old))
    inside = os.path.abspath(old.file).startswith(os.getcwd() + os.sep)
    folder = "." if inside else os.path.dirname(old.file)
    replacements = _replacements(old, new)
    return Edit(
        None,
        old.file,
        new.text,
        _diff(old, new),
        code=_changed_code(old, new),
        patch=_patch(old, folder, replacements),
        folder=folder,
        encoding=_encoding(old.file),
        replacements=replacements,
        checksum=file_edits.checksum(old.text),
    )


def _encoding(path: str) -> str:
    try:
        return file_edits.read_lines(path)[1].removesuffix("-sig")
    except ValueError:
        return "utf-8"


def _replacements(old: Unit, new: Unit) -> tuple[tuple[str, str], ...]:
    """Each change, with as many of the lines around it as it takes to tell its place."""
    lines, after, found = old.text.split("\n")[:-1], new.text.split("\n"), []
    for start, end, first, last in reversed(_changes(old, new)):
        text = "\n" + "".join(line + "\n" for line in lines)
        for margin in range(len(lines) + 1):
            above, below = lines[max(start - margin, 0) : start], lines[end : end + margin]
            before, then = (
                "".join(line + "\n" for line in (*above, *part, *below))
                for part in (lines[start:end], after[first:last])
            )
            if (
                before.strip()
                and then.strip()
                and text.count("\n" + before) == 1
                and "\n" + then not in text
            ):
                break
        found.append((before, then))
        lines[start:end] = after[first:last]
    return tuple(found)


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
    return [change[1:] for change in line_changes(old.text, new.text) if change[0] != "equal"]


def _changed_code(old: Unit, new: Unit) -> str:
    """Each function or top-level statement with a change, indented as it is in the file."""
    spans: dict[tuple[int, int], None] = {}
    if new.tree:
        for *_, first, last in _changes(old, new):
            for line in range(min(first + 1, max(last, 1)), max(last, 1) + 1):
                path = syntax.path_to(new.tree or ast.Module([], []), line)
                functions = [node for node in path if isinstance(node, syntax.SCOPES)]
                for node in (functions or path)[:1]:
                    start = syntax.first_line(node)
                    spans[start, node.end_lineno or start] = None
    lines = new.text.split("\n")
    return "\n\n".join("\n".join(lines[start - 1 : end]) for start, end in spans)


def _patch(old: Unit, folder: str, replacements: tuple[tuple[str, str], ...]) -> str:
    """From the file's own bytes, since git compares its line ends too."""
    path = old.file or ""
    try:
        before, encoding = file_edits.read_lines(path)
        after = file_edits.replaced(path, before, replacements)
    except ValueError:
        return ""
    if file_edits.text_of(before) != old.text:
        return ""
    if encoding == "utf-8-sig":
        for lines in (before, after):
            lines[0] = "\ufeff" + lines[0]
    name = os.path.relpath(path, folder).replace(os.sep, "/")
    tab = "\t" if " " in name else ""
    diff = difflib.unified_diff(before, after, f"a/{name}{tab}", f"b/{name}{tab}", n=_CONTEXT)
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in diff)
