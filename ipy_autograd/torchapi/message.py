"""The facts that one of torch's error messages gives."""

from __future__ import annotations

import re
from dataclasses import dataclass

_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")
_SHAPE = re.compile(r"inplace operation: \[\S+ \[([\d, ]*)\]\]")
_FUNCTION = re.compile(r"[Ff]unction '?([\w:]+)'? returned|[Oo]utput \d+ of ([\w:]+)")


@dataclass(frozen=True)
class Message:
    """An error's text. The rule that answers it supplies the kind and the situation."""

    text: str
    kind: str = ""
    situation: str = ""

    @property
    def versions(self) -> tuple[int, int] | None:
        """The version that was saved, and the one that backward found."""
        found = _VERSIONS.search(self.text)
        return (int(found[2]), int(found[1])) if found else None

    @property
    def shape(self) -> tuple[int, ...] | None:
        found = _SHAPE.search(self.text)
        return tuple(map(int, re.findall(r"\d+", found[1]))) if found else None

    @property
    def function(self) -> str:
        found = _FUNCTION.search(self.text)
        return found[1] or found[2] if found else ""

    @property
    def gist(self) -> str:
        """What two runs of one fault agree on: no hint, and versions only as their difference."""
        text = self.text.partition(" Hint:")[0]
        return _VERSIONS.sub(lambda found: f"is {int(found[1]) - int(found[2])} ahead", text)
