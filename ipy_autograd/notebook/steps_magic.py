"""`%%autograd_steps`, as an input transformer: it lets a fix's steps run once, after their failure."""

from __future__ import annotations

import re
from collections.abc import Callable

_STEPS = re.compile(r"\s*%%autograd_steps\b[ \t]*(\w*)")
_SKIPPED = (
    "autograd: these steps were skipped, because {}. You can delete this cell. To run them all the "
    "same, remove its first line."
)


def key_in(cell: str) -> str | None:
    """For a cell of steps, the key of their fix."""
    found = _STEPS.match(cell)
    return found[1] if found else None


def steps_transformer(why_not: Callable[[str], str]) -> Callable[[list[str]], list[str]]:
    """The magic becomes a comment, so that its cell is an ordinary one with the same lines."""

    def transform(lines: list[str]) -> list[str]:
        if (key := key_in(lines[0] if lines else "")) is None:
            return lines
        if reason := why_not(key):
            return [f"print({_SKIPPED.format(reason)!r})\n"]
        return ["# " + lines[0], *lines[1:]]

    transform.has_side_effects = True  # type: ignore[attr-defined]  # Enter must not submit it alone
    return transform
