"""Whether what a fix relies on has changed since it was tried."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .. import file_edits
from ..code.source import Unit
from ..render.words import listed
from ..replay.usage import usage_of
from ..replay.workspace import CellRun
from ..report import Fix
from .versions import Versions


def why_stale(
    fix: Fix, cells: Sequence[CellRun], later: Sequence[CellRun], namespace: dict[str, object]
) -> str:
    """A sentence, or "" if nothing has. `later` are those of the cells that ran after the report."""
    for edit in (edit for edit in fix.edits if edit.file and edit.checksum):
        try:
            has_changed = file_edits.has_changed(edit, file_edits.read_lines(edit.file or "")[0])
        except ValueError:
            has_changed = True
        if has_changed:
            return f"{os.path.basename(edit.file or '')} has changed since."
    edited = [cell for cell in cells if cell.number in {edit.cell for edit in fix.edits}]
    versions = Versions([*edited, *later])
    for cell in edited:
        if versions.latest(cell.unit).text.strip() != cell.unit.text.strip():
            return f"cell {cell.number} has been edited since."
    steps = Unit(0, None, "\n".join(step.source for step in fix.steps))
    used = usage_of(steps, namespace).reads
    for cell in later:
        if changed := sorted(used & usage_of(cell.unit, namespace).affects):
            return f"cell {cell.number} may have changed {listed(changed)} since."
    return ""
