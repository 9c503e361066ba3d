"""The grid of `%autograd_why`: the norm of each term's gradient in each module."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..report import Term
from .words import clip, joined, printable, width

TITLE = "Which term of the loss trains which module, as the norm of its gradient"
_DECADES = 8
_SHADES = " ░▒▓█"
_NEGLIGIBLE = 1e-6


def columns(terms: Sequence[Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for name in term.gradients))


def shade(terms: Sequence[Term], size: float | None) -> float:
    """From 0 to 1, on a log scale that ends at the largest in the grid."""
    largest = max((one or 0 for term in terms for one in term.gradients.values()), default=0)
    return max(0.08, 1 + math.log10(size / largest) / _DECADES) if size else 0.0


def number(value: float | None) -> str:
    return "?" if value is None else f"{value:.2g}"


def remarks(terms: Sequence[Term]) -> list[str]:
    """What the grid shows, in sentences."""
    sizes = [math.hypot(*(one or 0 for one in term.gradients.values())) for term in terms]
    found = []
    for at, (term, size) in enumerate(zip(terms, sizes, strict=True)):
        name = f"`{clip(term.source, 60)}`"
        later = [f"`{clip(t.source, 60)}`" for t in terms[at + 1 :] if t.source in term.opposes]
        if not size and None not in term.gradients.values():
            found.append(f"{name} gives no weight a gradient.")
        elif size and size < _NEGLIGIBLE * max(sizes):
            found.append(
                f"The gradient of {name} is {size / max(sizes):.0e} of the largest term's."
            )
        if later:
            found.append(f"{name} pulls against {joined(later)}, in the weights that they share.")
    return found


def to_lines(terms: Sequence[Term], limit: int) -> list[str]:
    """A wide grid is cut into several."""
    names = [clip(printable(term.source), 32) for term in terms]
    first = [["term", *names], ["in the loss", *(number(term.value) for term in terms)]]
    lines, shown = [f"{TITLE}:"], list(first)
    for name in columns(terms):
        sizes = [term.gradients.get(name, 0.0) for term in terms]
        cells = (f"{_SHADES[math.ceil(4 * shade(terms, size))]} {number(size)}" for size in sizes)
        column = [clip(printable(name)[::-1], 28)[::-1], *cells]
        if shown[2:] and sum(max(map(width, one)) + 2 for one in (*shown, column)) > limit:
            lines, shown = lines + _aligned(shown), list(first)
        shown.append(column)
    return lines + _aligned(shown)


def _aligned(table: list[list[str]]) -> list[str]:
    padded = [[cell + " " * (max(map(width, one)) - width(cell)) for cell in one] for one in table]
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
