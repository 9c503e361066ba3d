"""A fix as one cell to run now, and the instructions that go with it."""

from __future__ import annotations

import re
import textwrap

from ..report import Fix
from . import words

_CELL_MAGIC = re.compile(r"(?m)^(?=[ \t]*%%)")


def as_cell(fix: Fix) -> str:
    """Without steps, it is the repaired cells."""
    parts = [(step.note, step.source) for step in fix.steps]
    edits = (edit for edit in fix.edits if edit.cell is not None)
    parts = parts or [(f"Cell {edit.cell}, repaired.", edit.source) for edit in edits]
    if len(parts) == 1 and not fix.loses:
        return parts[0][1].strip("\n")
    # A cell magic is allowed only in a cell's first line.
    blocks = [f"{_comment(note)}\n{_plain(source)}" for note, source in parts]
    return "\n\n".join([_comment(fix.loses), *blocks] if fix.loses else blocks)


def _comment(text: str) -> str:
    return textwrap.fill(words.printable(text), 98, initial_indent="# ", subsequent_indent="# ")


def _plain(source: str) -> str:
    head = re.match(r"(?:[ \t]*(?:%%.*|#.*)?\n)*", source)
    split = head.end() if head else 0
    return (_CELL_MAGIC.sub("# ", source[:split]) + textwrap.dedent(source[split:])).strip("\n")


def instructions(fix: Fix) -> str:
    lines = [fix.stale and f"This fix is stale. {fix.stale}", fix.loses]
    for edit in (edit for edit in fix.edits if edit.cell is None):
        folder = f" in {edit.folder}" if edit.folder not in ("", ".") else ""
        how = (
            f"`git apply` takes this patch{folder}:\n{edit.patch}"
            if edit.patch
            else f"\n{edit.diff}"
        )
        lines.append(f"First change {edit.file} yourself. {how.rstrip()}")
    cells = [edit for edit in fix.edits if edit.cell is not None]
    if fix.steps:
        lines.append("Run the new cell to go on in this session. Nothing has been run yet.")
    elif cells:
        lines.append("The new cell holds the repaired code. Nothing has been run.")
    for edit in cells:
        changes = "\n".join(line for line in edit.diff.splitlines() if not line.startswith("@@"))
        lines.append(f"So that Run All works, change {words.edited_place(edit)}:\n{changes}")
    return "\n".join(filter(None, lines))
