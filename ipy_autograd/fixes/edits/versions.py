"""Tells which runs in the history are one cell of the notebook, and moves an edit between them."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Sequence

from ...code import syntax
from ...code.source import Unit
from ...code.syntax import DEFINITIONS
from ...replay.workspace import CellRun

_ALIKE, _ALIKE_WITH_ID = 0.7, 0.3


class Versions:
    """The history, as the notebook now has it."""

    def __init__(self, cells: Sequence[CellRun]) -> None:
        self.history = list(cells)
        self._latest: dict[int, CellRun] = {}
        self.current: list[CellRun] = []
        """The latest run of each cell, in the order in which these ran."""
        outlines = {cell: _Outline(cell.unit) for cell in cells}
        for cell in reversed(cells):
            later = (c for c in self.current if _is_version(cell, c, outlines[cell], outlines[c]))
            self._latest[cell.number] = latest = next(later, cell)
            if latest is cell:
                self.current.insert(0, cell)

    def latest(self, unit: Unit) -> Unit:
        found = self._latest.get(unit.cell or 0)
        return found.unit if found else unit

    def earlier(self, unit: Unit) -> list[CellRun]:
        """The earlier runs of a cell."""
        runs = (cell for cell in self.history if cell.number != unit.cell)
        return [cell for cell in runs if self._latest[cell.number].number == unit.cell]


class _Outline:
    """What a cell is compared by."""

    def __init__(self, unit: Unit) -> None:
        lines = (line.strip() for line in unit.text.splitlines())
        self.lines = {line for line in lines if line and not line.startswith(("%%", "#"))}
        body = unit.tree.body if unit.tree else []
        self.defines = {node.name for node in body if isinstance(node, DEFINITIONS)}
        self.binds = {name for node in body for name in syntax.bound_by(node)}


def _is_version(old: CellRun, new: CellRun, before: _Outline, after: _Outline) -> bool:
    """Without the front end's word, only a cell that failed or holds definitions counts."""
    shared = len(before.lines & after.lines) / max(len(before.lines), len(after.lines), 1)
    if old.cell_id and new.cell_id:
        is_kin = shared >= _ALIKE_WITH_ID or bool(before.binds and before.binds <= after.binds)
        return old.cell_id == new.cell_id and is_kin
    redefines = bool(before.defines) and before.defines <= after.defines
    is_retried = old.failed and shared >= _ALIKE
    return before.binds <= after.binds and (is_retried or redefines)


def carried(old: Unit, new: Unit, target: Unit) -> Unit | None:
    """`target`, changed as `old` was to give `new`. None if it lacks the lines that change."""
    if old.text == target.text:
        return dataclasses.replace(target, text=new.text)
    before, after, lines = (unit.text.split("\n") for unit in (old, new, target))
    blocks = difflib.SequenceMatcher(None, before, lines, autojunk=False).get_matching_blocks()
    place = {a + i: b + i for a, b, size in blocks for i in range(size)}
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for tag, start, end, first, last in reversed(changes):
        if tag == "equal":
            continue
        at = place[start - 1] + 1 if start == end and start - 1 in place else place.get(start)
        if at is None or any(place.get(start + i) != at + i for i in range(end - start)):
            return None
        lines[at : at + end - start] = after[first:last]
    result = dataclasses.replace(target, text="\n".join(lines))
    return result if result.tree else None
