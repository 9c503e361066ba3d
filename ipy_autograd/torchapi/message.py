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

    @classmethod
    def of_stale(
        cls, shape: tuple[int, ...], saved: int, now: int, wording: Message | None
    ) -> Message:
        """What torch says of a saved tensor that was written, in the words of `wording` if it fits."""
        versions = f"is at version {now}; expected version {saved}"
        if wording and wording.shape == shape:
            return cls(_VERSIONS.sub(versions, wording.text))
        return cls(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [Tensor {list(shape)}] {versions} instead."
        )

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
