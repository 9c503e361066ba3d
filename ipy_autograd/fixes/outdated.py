"""For a fault in code that the user has since replaced: the objects still run the old code."""

from __future__ import annotations

import os

from ..code.source import Sources, modules_from
from ..code.syntax import DEFINITIONS
from ..report import Finding
from . import renewal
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
            title = f"load {os.path.basename(unit.file)} again: it has changed since its import"
            return [Candidate(title, (), _MATHS, reloads=(unit.file,))]
        latest = versions.latest(unit)
        if frame.source.strip() in map(str.strip, latest.text.splitlines()) or not latest.tree:
            continue
        module = str(live.namespace.get("__name__", "__main__"))
        names = [node.name for node in latest.tree.body if isinstance(node, DEFINITIONS)]
        renewed = renewal.renewal(live, {(module, name): name for name in names})
        if renewed.lines and not renewed.factories:
            owners = " and ".join(f"`{root}`" for root in renewed.roots)
            title = f"give {owners} the code of cell {latest.cell}, which no longer has that line"
            return [Candidate(title, (), _MATHS, live=tuple(renewed.lines))]
    return []
