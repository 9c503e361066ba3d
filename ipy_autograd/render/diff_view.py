"""A fix's edits as the lines that a panel shows."""

from __future__ import annotations

from typing import NamedTuple

from ..report import Fix
from . import words

_MAX_LINES = 60
_MAX_COLUMNS = 300
_KINDS = {"+": "added", "-": "removed"}


class DiffLine(NamedTuple):
    """A line's kind is "added", "removed", "kept", "place" (a cell or a file) or "gap"."""

    kind: str
    text: str


def diff_lines(fix: Fix) -> list[DiffLine]:
    """Each cell or file is named once, and the gaps after that are marked."""
    lines = [(edit, line) for edit in fix.edits for line in edit.diff.splitlines() if line.strip()]
    shown, last = [], None
    for edit, line in lines[:_MAX_LINES]:
        if line.startswith("@@"):
            place = words.printable(edit.file or words.edited_place(edit).replace("`", ""))
            shown.append(DiffLine("gap", "") if edit is last else DiffLine("place", place))
            last = edit
        else:
            text = words.clip(words.printable(f"{line[0]} {line[1:]}"), _MAX_COLUMNS)
            shown.append(DiffLine(_KINDS.get(line[0], "kept"), text))
    if len(lines) > _MAX_LINES:
        shown.append(
            DiffLine("place", f"… and {words.counted(len(lines) - _MAX_LINES, 'more line')}")
        )
    return shown
