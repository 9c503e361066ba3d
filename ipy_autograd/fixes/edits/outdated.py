"""For a fault in code that the user has since replaced: the objects still run the old code."""

from __future__ import annotations

import dataclasses
import inspect
import os

from ...code import syntax
from ...code.source import Sources, modules_from
from ...report import Finding, Frame
from .editing import Candidate
from .live import Live
from .versions import Versions

_MATHS = "your latest code runs"


def latest_code(
    finding: Finding, sources: Sources, versions: Versions, live: Live
) -> list[Candidate]:
    """A fix without an edit, if a blamed line is no longer in its cell or file."""
    sites = filter(None, (finding.culprit, finding.origin))
    for frame in (site.user_frame for site in sites):
        unit = sources.unit_of(frame)
        if unit.is_outdated and unit.file and modules_from(unit.file):
            title = f"use the new code of {os.path.basename(unit.file)}, which has changed since its import"
            return [Candidate(title, (), _MATHS, reloads=(unit.file,))]
        latest = versions.latest(unit)
        if frame.source.strip() in map(str.strip, latest.text.splitlines()) or not latest.tree:
            continue
        path = syntax.path_to(unit.tree, frame.line) if unit.tree else []
        name = getattr(path[0], "name", None) if path else None
        if any(getattr(node, "name", "") == name for node in latest.tree.body):
            title = f"use the code of cell {latest.cell}, which no longer has that line"
            lines = _updating(frame, sources, live)
            return [Candidate(title, (), _MATHS, live=lines)] if lines else []
    return []


def with_older_classes(
    candidate: Candidate, finding: Finding, sources: Sources, live: Live
) -> Candidate:
    """An edit is made to the latest version of a cell, and the faulty model may be of an earlier one."""
    sites = filter(None, (finding.culprit, finding.origin))
    edited = {old.cell for old, _ in candidate.units}
    frames = (site.user_frame for site in sites)
    older = (frame for frame in frames if frame.cell and frame.cell not in edited)
    lines = [line for frame in older for line in _updating(frame, sources, live)]
    return dataclasses.replace(candidate, live=(*dict.fromkeys(lines), *candidate.live))


def _updating(frame: Frame, sources: Sources, live: Live) -> tuple[str, ...]:
    """The lines that give the code of a class to its earlier version that a frame was running."""
    name, _, method = frame.function.partition(".")
    latest, text, older = live.namespace.get(name), sources.unit_of(frame).text, dict[type, str]()
    for held in live.everything:
        kind = type(held.value)
        code = getattr(inspect.unwrap(vars(kind).get(method, int)), "__code__", None)
        is_older = kind is not latest and kind.__name__ == name
        if is_older and code and sources.locate(code)[0].text == text:
            older.setdefault(kind, held.path)
    lines = [f"ipy_autograd.update_code({name}, replacing=type({one}))" for one in older.values()]
    return ("import ipy_autograd", *lines) if lines and isinstance(latest, type) else ()
