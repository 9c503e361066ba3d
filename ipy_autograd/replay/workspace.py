"""What a replay needs to know about the place where the user's code runs."""

from __future__ import annotations

import ast
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..code.source import Sources, Stack, Unit
from ..patches import Patches
from .randomness import RandomState


@dataclass(eq=False)
class CellRun:
    """One execution of a cell. For a cell run before we were loaded, only the text is known."""

    unit: Unit
    sequence_nr: int | None = None
    """The number of the first node that it can have made."""
    random: RandomState | None = None
    grad_mode: bool | None = None
    seconds: float = 0.0
    """How long it ran, less an allowance for first imports."""
    failed: bool = False
    interrupted: bool = False
    ended_at: Stack = ()
    """Where it failed."""
    part: ast.Module | None = None
    """For the trial of a fix's steps, the statements to run in place of the unit's own."""
    cell_id: str | None = None
    """The front end's name for the cell, which stays the same from run to run."""

    @property
    def number(self) -> int:
        return self.unit.cell or 0

    def tree_that_ran(self, sources: Sources) -> ast.Module | None:
        """Without the statements after the one that failed."""
        tree = self.unit.tree
        if tree:
            for frame in sources.frames(self.ended_at):
                if tree is not None and sources.unit_of(frame).text == self.unit.text:
                    return ast.Module([s for s in tree.body if s.lineno <= frame.line], [])
        return tree


@dataclass
class Workspace:
    """The user's variables and cells."""

    namespace: dict[str, object]
    sources: Sources
    cells: list[CellRun] = field(default_factory=list)
    """In the order in which they ran, up to the cell under investigation."""
    record_cells: int = 0
    """How many cells will be recorded after a failure that is not explained."""
    mute_front_end: Callable[[Patches, Callable[[], bool]], None] = lambda patches, when: None
    """Mutes the front end's own channels, such as displays and widgets."""
    is_interactive: bool = True
    """The user goes on working in it, so a fix needs steps. A script is simply run again."""

    def that_ran(self) -> Iterator[tuple[Unit, ast.Module]]:
        """Newest first."""
        trees = ((cell.unit, cell.tree_that_ran(self.sources)) for cell in reversed(self.cells))
        return ((unit, tree) for unit, tree in trees if tree is not None)


@dataclass
class Budget:
    """What one request may spend. Automatic work shares one; each manual request gets its own."""

    seconds: float | None = 10.0
    """None for no limit."""
    memory: int | None = None
    """The most bytes to copy, if the user has set a limit besides the memory that is free."""
    progress: Callable[[str], None] = lambda text: None
    announce: Callable[[str], None] | None = None
    """If given, what cannot be put back is used after saying so through this."""
    started: float = field(default_factory=time.monotonic)
    shown: float = 0.0
    """The seconds that the latest message of progress gave."""
    interrupted: bool = False
    exhausted: str = ""
    """If memory has run out or a rollback has failed, the reason why nothing more is run."""

    @property
    def left(self) -> float | None:
        return None if self.seconds is None else self.seconds - (time.monotonic() - self.started)

    def covers(self, seconds: float) -> bool:
        has_time = self.left is None or seconds < self.left
        return has_time and not (self.interrupted or self.exhausted)
