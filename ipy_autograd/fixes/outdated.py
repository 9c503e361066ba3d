"""For a fault in code that the user has since replaced: the objects still run the old code."""

from __future__ import annotations

import os

from ..code import syntax
from ..code.source import Sources, modules_from
from ..report import Finding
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
            lines = "import ipy_autograd", f"ipy_autograd.update_code({name})"
            return [Candidate(title, (), _MATHS, live=lines)]
    return []
