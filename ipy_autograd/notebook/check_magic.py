"""`%%autograd_check`, as an input transformer: its cell stays an ordinary one."""

from __future__ import annotations

import re

from ..errors import contained

MISPLACED = "%%autograd_check checks a whole cell: move it to the cell's first line"
_CHECK = re.compile(r"\s*%%autograd_check[ \t]*(#.*)?\s*$")
_WRAPPER = re.compile(r"\s*%%(time|timeit|capture|prun)\b")
"""Cell magics that run their body as Python. The body of any other is left as it is."""


def _position(lines: list[str]) -> int | None:
    """The magic's line, if only other cell magics, then comments, are above it."""
    commented = False
    for index, line in enumerate(lines):
        if _CHECK.match(line):
            # IPython takes no other cell magic under a comment.
            return None if commented and _starts_with_magic(lines[index + 1 :]) else index
        if line.lstrip().startswith("#"):
            commented = True
        elif line.strip() and (commented or not _starts_with_magic([line])):
            break
    return None


def _starts_with_magic(lines: list[str]) -> bool:
    return "".join(lines).lstrip().startswith("%%")


def is_checked(cell: str) -> bool:
    return _position(cell.splitlines(keepends=True)) is not None


def is_wrapped(cell: str) -> bool:
    """Whether another magic runs a checked cell's code, and may swallow its error."""
    return any(map(_WRAPPER.match, cell.splitlines()))


def strip_check_magic(lines: list[str]) -> list[str]:
    """Turn the magic into a comment, so that its cell is an ordinary one with the same lines.

    Next to another cell magic it is dropped, because that one's body starts below them both.
    """
    with contained():
        return _stripped(lines)
    return lines


def _stripped(lines: list[str]) -> list[str]:
    if (index := _position(lines)) is None:
        return lines
    above, below = lines[:index], lines[index + 1 :]
    if any(_starts_with_magic([line]) and not _WRAPPER.match(line) for line in above):
        return lines
    if _starts_with_magic(below):
        first = next(number for number, line in enumerate(below) if line.strip())
        return [*above, *below[first:]]
    if _WRAPPER.match(next((line for line in reversed(above) if line.strip()), "")):
        return [*above, *below]
    return [*above, "# " + lines[index], *below]


strip_check_magic.has_side_effects = True  # type: ignore[attr-defined]  # Enter must not submit it alone
