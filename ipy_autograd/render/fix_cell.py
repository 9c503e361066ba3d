"""A fix as one cell to run now, and the instructions that go with it."""

from __future__ import annotations

import re
import textwrap

from ..report import Fix
from . import words

_CELL_MAGIC = re.compile(r"(?m)^(?=[ \t]*%%)")


def as_cell(fix: Fix, saves_files: bool = True) -> str:
    """Without steps, it is the repaired cells."""
    parts = [(step.note, step.source) for step in fix.steps]
    edits = (edit for edit in fix.edits if edit.cell is not None)
    parts = parts or [(f"Cell {edit.cell}, repaired.", edit.source) for edit in edits]
    calls = [
        f"ipy_autograd.edit_file(\n    {edit.file!r},\n{_argument(old)}\n{_argument(new)}\n)"
        for edit in fix.edits
        for old, new in edit.replacements
    ]
    if calls and saves_files:
        parts.insert(
            0,
            (
                f"Save the edit in {words.files_of(fix)}.",
                "\n".join(["import ipy_autograd", *calls]),
            ),
        )
    if len(parts) == 1 and not fix.loses:
        return parts[0][1].strip("\n")
    # A cell magic is allowed only in a cell's first line.
    blocks = [f"{_comment(note)}\n{_plain(source)}" for note, source in parts]
    return "\n\n".join([_comment(fix.loses), *blocks] if fix.loses else blocks)


def _argument(text: str) -> str:
    """A string literal for each line."""
    return "\n".join(f"    {line!r}" for line in text.splitlines(keepends=True)) + ","


def _comment(text: str) -> str:
    return textwrap.fill(words.printable(text), 98, initial_indent="# ", subsequent_indent="# ")


def _plain(source: str) -> str:
    head = re.match(r"(?:[ \t]*(?:%%.*|#.*)?\n)*", source)
    split = head.end() if head else 0
    return (_CELL_MAGIC.sub("# ", source[:split]) + textwrap.dedent(source[split:])).strip("\n")


def instructions(fix: Fix, is_saved: bool = False) -> str:
    lines = [fix.stale and f"This fix may be out of date: {fix.stale}", fix.loses]
    for edit in (edit for edit in fix.edits if edit.cell is None):
        if is_saved:
            lines.append(f"Saved the edit in {edit.file}.")
        elif edit.replacements:
            lines.append(f"The new cell first saves this edit in {edit.file}:\n{edit.diff}")
        else:
            lines.append(f"First change {edit.file} yourself:\n{edit.diff}")
    cells = [edit for edit in fix.edits if edit.cell is not None]
    if fix.steps:
        lines.append("Run the new cell to go on in this session. It has not been run yet.")
    elif cells:
        lines.append("The new cell holds the repaired code. Nothing has been run.")
    for edit in cells:
        changes = "\n".join(line for line in edit.diff.splitlines() if not line.startswith("@@"))
        start = words.clip(words.printable(edit.first_line), 60)
        which = f", the one that starts with the line `{start}`" if start else ""
        lines.append(f"So that Run All works, also change cell {edit.cell}{which}:\n{changes}")
    return "\n".join(filter(None, lines))
