"""Whether what a fix relies on has changed since it was tried."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import file_edits
from ..code import syntax
from ..code.source import Unit
from ..objects import Name, is_opaque, walk
from ..render.words import listed
from ..replay.workspace import CellRun
from ..report import Fix
from ..torchapi import internals
from .edits.versions import Versions


def fingerprints(fixes: Iterable[Fix], namespace: Mapping[str, object]) -> dict[str, int]:
    """For each variable that the steps read, a number that changes with it."""
    names = {name for fix in fixes for name in _read_by(fix)} & namespace.keys()
    with internals.unobserved():
        return {name: _fingerprint(name, namespace[name]) for name in names}


def models_named(
    fixes: Iterable[Fix], failed: Unit, namespace: Mapping[str, object]
) -> dict[str, weakref.ref[Any]]:
    """The variables of the steps and of the failed cell that hold a model or an optimizer."""
    trees = [failed.tree, *(Unit(0, None, step.source).tree for fix in fixes for step in fix.steps)]
    names = {name for tree in trees if tree for name in syntax.names_in(tree)}
    values = {name: namespace[name] for name in names & namespace.keys()}
    return {name: weakref.ref(value) for name, value in values.items() if _has_weights(value)}


def _has_weights(value: Any) -> bool:
    is_module = issubclass(type(value), torch.nn.Module) and "_parameters" in vars(value)
    is_model = is_module and any(True for _ in torch.nn.Module.parameters(value))
    return is_model or issubclass(type(value), torch.optim.Optimizer)


def replaced(models: Mapping[str, weakref.ref[Any]], namespace: Mapping[str, object]) -> list[str]:
    """Those of `models_named` that now hold another one, which the steps would drop or train."""
    now = ((name, namespace.get(name), old()) for name, old in sorted(models.items()))
    return [name for name, new, old in now if new is not old and _has_weights(new)]


def _read_by(fix: Fix) -> set[str]:
    tree = Unit(0, None, "\n".join(step.source for step in fix.steps)).tree
    return syntax.reads_before_binding(tree.body) if tree else set()


def _fingerprint(name: str, value: object) -> int:
    if is_opaque(value):
        return hash(value) if type(value) in (int, float, str) else id(value)
    parts: list[object] = [id(value)]
    for held in walk([Name(name, name, True, value)], {}):
        if internals.is_tensor(held.value):
            parts.append(internals.version(held.value) if held.value.requires_grad else 0)
        elif type(held.value) is list:
            parts.append(len(held.value))
    return hash(tuple(parts))


def why_stale(
    fix: Fix,
    cells: Sequence[CellRun],
    later: Sequence[CellRun],
    before: Mapping[str, int],
    namespace: Mapping[str, object],
) -> str:
    """A sentence, or "" if nothing has. `later` are those of the cells that ran after the report,
    and `before` has the fingerprints of that time."""
    for edit in (edit for edit in fix.edits if edit.file and edit.checksum):
        try:
            has_changed = file_edits.has_changed(edit, file_edits.read_lines(edit.file or "")[0])
        except ValueError:
            has_changed = True
        if has_changed:
            return f"{os.path.basename(edit.file or '')} has changed since."
    edited = {edit.cell: edit.source.strip() for edit in fix.edits}
    versions = Versions([*(cell for cell in cells if cell.number in edited), *later])
    for cell in (cell for cell in cells if cell.number in edited):
        if versions.latest(cell.unit).text.strip() not in (
            cell.unit.text.strip(),
            edited[cell.number],
        ):
            return f"cell {cell.number} has been edited since."
    now = fingerprints([fix], namespace)
    changed = sorted(
        name for name in _read_by(fix) & before.keys() if now.get(name) != before[name]
    )
    return f"{listed(changed)} {'have' if changed[1:] else 'has'} changed since." if changed else ""


def has_run_again(failed: CellRun, later: Sequence[CellRun], line: str) -> bool:
    """Whether a cell has run again, perhaps edited. `line` is the one at which it failed, if any."""
    has_line = any(line in map(str.strip, cell.unit.text.splitlines()) for cell in later)
    return (bool(line) and has_line) or Versions([failed, *later]).latest(
        failed.unit
    ) != failed.unit
