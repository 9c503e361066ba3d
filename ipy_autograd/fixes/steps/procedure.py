"""The steps of one fix, as text for the user and as syntax for their trial."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...code import syntax
from ...code.source import Unit
from ...replay.frames import FrameState
from ...replay.workspace import CellRun
from ...report import FixStep

_MARK = re.compile(rf"(?m)^ *{syntax.MARK}\(.*\n?")
_MAGIC = re.compile(rf"(?m){syntax.MAGIC_CALL}\((['\"].*)\)$")
PASSED, REPEATED, WALKED, FAILED, NEW = syntax.PASSED, "repeated", "walked", "failed", "new"
"""The parts of the steps, each of which starts at a mark: what comes after the failed statement, what
runs a second time, the test of a loop's iterable, the failed statement, and code of the fix's own."""
ENTERED = "entered"
"""The part in which a trial enters and leaves a context manager, to see what that does."""
REWOUND = "rewound"
"""At this mark, a trial goes back to the last good state."""


@dataclass(frozen=True)
class Piece:
    """One step. Its syntax keeps the positions that it has in `unit`, so that a trial can blame them."""

    source: str
    note: str
    unit: Unit
    tree: ast.Module | None

    @classmethod
    def of_text(cls, source: str, note: str) -> Piece:
        unit = Unit(0, None, source)
        return cls(source, note, unit, unit.tree)

    @classmethod
    def of_syntax(cls, body: list[ast.stmt], note: str, unit: Unit) -> Piece:
        tree = ast.Module(body, [])
        source = _MARK.sub("", ast.unparse(tree))
        source = _MAGIC.sub(lambda call: ast.literal_eval(call[1]), source)
        return cls(source.strip("\n"), note, unit, tree)

    def as_cell(self) -> CellRun:
        return CellRun(self.unit, part=self.tree)


@dataclass(frozen=True)
class Procedure:
    """All the steps of one fix."""

    pieces: tuple[Piece, ...]
    loses: tuple[str, ...] = ()
    """In sentences, how the session will differ from that of a run that never failed."""
    can_be_tried: bool = False
    """It continues the failed run, and is plain enough to run in a transaction."""
    repeats: bool = False
    """It runs a finished statement again, or a part of the one that failed."""
    resumed: Sequence[FrameState] = ()
    """The failed calls that it goes on with."""
    appended: frozenset[str] = frozenset()
    """In words, the files that it opens again in order to append to them."""
    remade: frozenset[str] = frozenset()
    """The variables that it binds again, and that must keep their data or their length."""
    older: frozenset[str] = frozenset()
    """The variables from before the failed iteration that it binds again."""
    shuffled: tuple[str, ...] = ()
    """The iterables that it takes from their start again, and that may come in another order."""
    cut_loop: frozenset[str] = frozenset()
    """The lines of the innermost loop whose other items it leaves out, stripped."""

    @property
    def steps(self) -> tuple[FixStep, ...]:
        return tuple(FixStep(piece.source, piece.note) for piece in self.pieces if piece.source)

    def losing(self, *sentences: str) -> Procedure:
        return dataclasses.replace(self, loses=(*self.loses, *filter(None, sentences)))
