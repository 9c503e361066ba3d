"""The part of a cell or a file that a fixer edits, as plain Python with one statement to a line.

Fixers then need not know about magics, `;` or one-line suites such as `if done: break`. After an
edit, every line that it left alone comes back byte for byte.
"""

from __future__ import annotations

import ast
import bisect
import collections
import dataclasses
import difflib
import functools
import itertools
import re
from typing import NamedTuple

from ...code import syntax
from ...code.source import Unit
from ...report import Span

_MASKED_MAGIC = re.compile(rf"{syntax.MAGIC_CALL}\((['\"].*['\"])\)")


class _Line(NamedTuple):
    """One line of an excerpt, and where it came from."""

    text: str
    origin: int
    """The index of the line in the unit."""
    column: int = 0
    """Where its code starts in that line, if it was split off."""


class Excerpt:
    """A whole cell, or the top-level definition of a file that holds a line.

    Parsing a whole model file with libcst would take about a second.
    """

    def __init__(self, unit: Unit, definition: ast.stmt | None) -> None:
        self.unit = unit
        self._typed = unit.text.split("\n")
        self._python = (unit.python or "").split("\n")
        self._start = syntax.first_line(definition) - 1 if definition else 0
        self._end = (definition.end_lineno or 0) if definition else len(self._python)
        self._lines = self._split(definition or unit.tree or ast.Pass())
        self.text = "\n".join(line.text for line in self._lines)

    def _split(self, tree: ast.AST) -> list[_Line]:
        breaks: dict[int, list[tuple[int, str]]] = collections.defaultdict(list)
        pending = [(tree, _indent(self._python[self._start]))]
        for parent, outer in pending:
            for block in syntax.blocks(parent):
                line, column = self._position(block[0])
                before = self._python[line][:column]
                indent = (
                    before if not before.strip() else outer + ("\t" if "\t" in outer else "    ")
                )
                for statement in block:
                    line, column = self._position(statement)
                    is_timed = self._typed[line].lstrip().startswith("%time ")
                    if self._python[line][:column].strip() and not is_timed:
                        breaks[line].append((column, indent))
                    pending.append((statement, indent))
        lines = []
        for index in range(self._start, self._end):
            text, starts = self._python[index], [(0, ""), *sorted(breaks[index])]
            for (start, indent), (end, _) in itertools.pairwise([*starts, (len(text), "")]):
                code = text[start:end] if end == len(text) else text[start:end].rstrip("; \t")
                lines.append(_Line(indent + code, index, start))
        return lines

    def _position(self, statement: ast.stmt) -> tuple[int, int]:
        line = statement.lineno - 1
        return line, len(self._python[line].encode()[: statement.col_offset].decode())

    def moved(self, span: Span) -> Span:
        """Where a stretch of the unit lies in the excerpt."""
        return (*self._point(span[0], span[1]), *self._point(span[2], span[3] - 1, 1))

    def _point(self, line: int, column: int, past: int = 0) -> tuple[int, int]:
        index = bisect.bisect(self._lines, (line - 1, column), key=lambda found: found[1:]) - 1
        found = self._lines[index]
        shift = len(_indent(found.text)) - found.column if found.column else 0
        return index + 1, column + shift + past

    def applied(self, edited: str) -> Unit:
        """The unit, with the changes that were made to the excerpt's text."""
        new = edited.split("\n")
        matcher = difflib.SequenceMatcher(None, self.text.split("\n"), new, autojunk=False)
        result: list[list[str]] = [[self._as_typed(line)] for line in new]
        for start, first, size in matcher.get_matching_blocks():
            kept = enumerate(self._lines[start : start + size], first)
            for origin, group in itertools.groupby(kept, lambda pair: pair[1].origin):
                places = [place for place, _ in group]
                if self._may_join(origin, places, new):
                    result[places[0] : places[-1] + 1] = [[] for _ in places]
                    result[places[0]] = [self._typed[origin]]
        lines = (*self._typed[: self._start], *itertools.chain(*result), *self._typed[self._end :])
        return dataclasses.replace(self.unit, text="\n".join(lines))

    def _may_join(self, origin: int, places: list[int], new: list[str]) -> bool:
        """Whether the pieces of a line are all there, and no statement has joined their suite."""
        first, after = (
            bisect.bisect_left(self._lines, n, key=lambda line: line.origin)
            for n in (origin, origin + 1)
        )
        if after - first != len(places):
            return False
        following = (line for line in new[places[-1] + 1 :] if line.strip()[:1] not in ("", "#"))
        own, inner = _indent(new[places[0]]), _indent(new[places[-1]])
        return own == inner or len(_indent(next(following, ""))) <= len(own)

    @functools.cached_property
    def _masks(self) -> tuple[str, dict[str, str]]:
        """The margin of a cell that is indented as a whole, and each magic by its Python form."""
        pairs = [pair for pair in zip(self._python, self._typed, strict=True) if pair[0].strip()]
        width = min(
            (len(_indent(typed)) - len(_indent(plain)) for plain, typed in pairs), default=0
        )
        magics = {a.strip(): b.strip() for a, b in pairs if a.strip() != b.strip()}
        return pairs[0][1][:width] if pairs else "", magics

    def _as_typed(self, line: str) -> str:
        """A new or changed line, with its magic put back."""
        if self.unit.cell is None or not line.strip():
            return line
        margin, magics = self._masks
        code = magics.get(line.strip(), line.lstrip())
        code = _MASKED_MAGIC.sub(lambda found: ast.literal_eval(found[1]), code)
        if "%time " in self.unit.text:
            code = re.sub(rf"^{syntax.TIME_MASK}(?=\S)", "%time ", code)
            code = re.sub(r"^([\w., ]+= ?) {6}(?=\S)", r"\1%time ", code)
        return margin + _indent(line) + code


def definition_around(unit: Unit, line: int) -> ast.stmt | None:
    """In a file, the top-level class or function that holds a line."""
    path = syntax.path_to(unit.tree, line) if unit.tree and unit.file else []
    return path[0] if path and isinstance(path[0], syntax.DEFINITIONS) else None


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
