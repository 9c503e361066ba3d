"""The steps of a fix: the least code that makes its edits take effect in the session that failed.

Edited definitions run again, and existing objects are handed them. Of the other statements, only
those run that were edited, or that make what the failed run has used up. Models and optimizers
stay as they are, unless nothing else works.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..code import syntax
from ..code.source import Unit
from ..objects import Name
from ..replay.planning import Planner
from ..replay.workspace import CellRun
from ..report import Step
from . import renewal
from .diffs import first_line
from .editing import Candidate
from .live import Live
from .statements import Statement, statements_of
from .versions import Versions


@dataclass(frozen=True)
class Piece:
    """One step, and the cell that it is taken from, if any."""

    source: str
    note: str
    cell: CellRun | None = None
    is_whole: bool = False

    def as_cell(self) -> CellRun:
        """To be run from the session's own random state and grad mode."""
        unit = Unit(self.cell.number if self.cell else 0, None, self.source)
        return CellRun(unit, seconds=self.cell.seconds if self.cell and self.is_whole else 0.0)


@dataclass(frozen=True)
class Route:
    """One way to follow a fix."""

    pieces: tuple[Piece, ...]
    rebuilds: tuple[str, ...] = ()
    """The trained variables that it binds anew."""
    loses: str = ""
    work: tuple[tuple[int, int], ...] = ()
    """By cell and count, the statements that it runs besides definitions."""
    zeroes: bool = False

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(Step(piece.source, piece.note) for piece in self.pieces)

    def zeroing(self, lines: Sequence[str]) -> Route:
        piece = Piece("\n".join(lines), "Zero the gradients that the failed run left.")
        return dataclasses.replace(self, pieces=(piece, *self.pieces), zeroes=True)


@dataclass
class _Choice:
    """The statements of a route."""

    stale: set[str]
    """Variables whose value today will not do."""
    rebuilt: set[str] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    restarted: set[str] = field(default_factory=set)


class Router:
    """Finds the routes for one candidate, from the least disturbing to the most."""

    def __init__(
        self, candidate: Candidate, planner: Planner, versions: Versions, live: Live
    ) -> None:
        self.candidate, self.planner, self.live = candidate, planner, live
        self.units = {cell: cell.unit for cell in versions.current}
        self.statements: list[Statement] = []
        self.removed: list[Statement] = []
        self.failing = versions.current[-1]
        edits = {old.cell: new for old, new in candidate.units}
        for cell in versions.current:
            unit = self.units[cell] = edits.get(cell.number, cell.unit)
            kept, removed = statements_of(cell, unit, planner.sources, live)
            self.statements += [s for s in kept if s.ran or cell is self.failing]
            self.removed += removed
        self.earlier = [s for s in self.statements if s.cell is not self.failing]
        self.last = [s for s in self.statements if s.cell is self.failing]
        self._load_files()
        self._redefine()

    def _load_files(self) -> None:
        self.files = {old.file: new for old, new in self.candidate.units if old.file}
        self.redefined: set[str] = set()
        self.reload: list[Piece] = []
        self.factories: set[str] = set()
        if modules := renewal.modules_to_reload([*self.files, *self.candidate.reloads]):
            lines, renewed, self.redefined = renewal.reloading(self.live, modules)
            self.factories = renewed.factories
            names = " and ".join(f"`{module.__name__}`" for module in modules)
            note = f"Load {names} again" + _and_hand_over(renewed, "its new code")
            self.reload = [Piece("\n".join([*lines, *renewed.lines]), note)]
            self.redefined |= set(filter(None, map(self.live.name_for, modules)))

    def _redefine(self) -> None:
        """The edited definitions, and those that are built on them, such as subclasses."""
        self.definitions: list[Statement] = []
        for statement in self.statements:
            if statement.is_definition and statement.ran:
                uses = syntax.reads_before_binding(statement.nodes)
                if statement.edited or uses & self.redefined:
                    self.definitions.append(statement)
                    self.redefined |= statement.binds
        module = str(self.live.namespace.get("__name__", "__main__"))
        names = [name for statement in self.definitions for name in statement.binds]
        self.renewed = renewal.renewal(self.live, {(module, name): name for name in names})
        self.factories |= self.renewed.factories

    def routes(self, replayed: Sequence[int]) -> Iterator[Route]:
        edited = [s for s in (*self.statements, *self.removed) if not s.is_definition]
        edited = [s for s in edited if s in self.removed or self._must_run(s)]
        changed = {
            name
            for statement in edited
            if statement.cell is not self.failing and not self._is_stood_in_for(statement)
            for name in statement.usage.affects
        }
        users = [s for s in self.earlier if not s.is_definition and s.names & self.redefined]
        aliases = {n for s in users for n in s.binds if callable(self.live.namespace.get(n))}
        narrow = self._downstream(changed) | aliases
        story = (s for s in self.earlier if s.cell.number in replayed or s in users)
        wide = self._downstream(narrow | {name for s in story for name in s.binds})
        wide |= self.planner.hints.variables
        rebuilt = self._outdated()
        options = [(narrow, set[str](), True), (wide, set[str](), True)]
        if rebuilt and self._changes_how_it_is_built():
            options = []
        reads = {name for statement in self.last for name in statement.usage.reads}
        rebuilt = rebuilt or {name for name in reads if self.live.is_trained(name)}
        options += [(wide, self._with_dependents(rebuilt), keep) for keep in (True, False)]
        seen = []
        for stale, anew, carry in options:
            route = self._route(self._choose(stale, anew), carry)
            if route.steps not in seen:
                seen.append(route.steps)
                yield route

    def _must_run(self, statement: Statement) -> bool:
        lines = {line.strip() for line in statement.text.splitlines()}
        is_covered = lines & self.candidate.covered and not lines & self.candidate.new_lines
        return statement.edited and not is_covered

    def _is_stood_in_for(self, statement: Statement) -> bool:
        """Whether a statement has only given way to one that the live lines cover."""
        twins = (s for s in self.statements if s.cell is statement.cell and self._must_run(s))
        return statement in self.removed and bool(self.candidate.live) and not any(twins)

    def _downstream(self, names: set[str]) -> set[str]:
        """With the variables that were computed from them. No model is among these."""
        names = {name for name in names if not self.live.is_trained(name)}
        for statement in self.earlier:
            if statement.names & names and not statement.is_definition:
                names |= {name for name in statement.binds if not self.live.is_trained(name)}
        return names

    def _outdated(self) -> set[str]:
        """The trained variables that were built by code which has been edited."""
        builders = [s for s in self.statements if s.ran and s.binds and s.builds and not s.trains]
        return {
            name
            for statement in builders
            if self._must_run(statement) or statement.usage.reads & self.redefined
            for name in statement.builds
        }

    def _changes_how_it_is_built(self) -> bool:
        builders = [s for s in self.statements if s.ran and not s.is_definition and s.builds]
        called = {syntax.callee(node) for s in builders for node in ast.walk(s.tree)}
        makers = [
            function
            for _, new in self.candidate.units
            for function in ast.walk(new.tree or ast.Module([], []))
            if isinstance(function, ast.FunctionDef) and function.name in ("__init__", *called)
            for line in range(function.lineno, (function.end_lineno or 0) + 1)
            if new.line(line).strip() in self.candidate.new_lines
        ]
        return bool(makers) or any(self._must_run(s) and not s.trains for s in builders)

    def _with_dependents(self, rebuilt: set[str]) -> set[str]:
        """An optimizer is of no use to a new model."""
        rebuilt = set(rebuilt)
        for statement in self.statements:
            if statement.ran and statement.names & rebuilt and not statement.is_definition:
                rebuilt |= statement.builds
        return rebuilt

    def _is_setup(self, statement: Statement, rebuilt: set[str]) -> bool:
        """Whether running it again would undo the training of something that is being kept."""
        if not statement.ran or statement.is_definition or self._must_run(statement):
            return False
        same_cell = (s for s in self.statements if s.cell is statement.cell and s.ran)
        handed = {name for s in same_cell for name in statement.handed & s.binds & s.builds}
        prepares = set() if statement.differentiates else statement.sets_up | handed
        is_hooking = statement.names & self.factories
        return bool((statement.builds | prepares) - rebuilt) and not is_hooking

    def _choose(self, stale: set[str], rebuilt: set[str]) -> _Choice:
        """A backward slice from the failing cell."""
        live = {name for line in self.candidate.live for name in _bound_by(line)}
        choice = _Choice(stale | rebuilt, rebuilt)
        last = [s for s in self.last if not self._is_setup(s, rebuilt)]
        needed: set[str] = set()
        for statement in reversed(last):
            needed = (needed - _always_binds(statement)) | statement.usage.reads
        bound_later = {name for statement in self.last for name in statement.binds}
        self._carried = needed & bound_later
        taken: list[Statement] = []
        for statement in reversed(self.earlier):
            wanted = needed - live
            if not statement.is_definition and self._is_needed(statement, wanted, choice):
                taken.insert(0, statement)
                choice.restarted |= statement.binds & wanted & self._carried
                needed = (needed - _always_binds(statement)) | statement.usage.reads
                moved_on = statement.usage.reads & (bound_later | statement.binds)
                choice.stale |= {name for name in moved_on if not self.live.is_trained(name)}
            bound_later |= statement.binds
        made = {name for statement in taken for name in statement.binds}
        passes = [s for s in self.earlier if s.names & made and s.differentiates and not s.trains]
        start = self.earlier.index(taken[0]) if taken else 0
        choice.statements = [
            s for s in self.earlier[start:] if s in taken or (s in passes and not s.binds)
        ] + last
        return choice

    def _is_needed(self, statement: Statement, wanted: set[str], choice: _Choice) -> bool:
        if self._must_run(statement):
            return True
        if statement.names & self.factories:
            return True
        if not statement.names & wanted or self._is_setup(statement, choice.rebuilt):
            return False
        prepares = statement.builds | statement.sets_up | statement.handed
        if prepares & wanted & choice.rebuilt and not statement.trains:
            return True
        if statement.trains or (statement.differentiates and not statement.binds):
            return False
        affected = (statement.usage.affects & wanted) - choice.rebuilt
        if isinstance(statement.nodes[0], ast.Expr) and syntax.callee(statement.nodes[0].value) in (
            "print",
            "display",
        ):
            return False
        return any(
            (name in choice.stale and not self.live.is_trained(name)) or self.live.holds_graph(name)
            for name in affected
        )

    def _route(self, choice: _Choice, carry: bool) -> Route:
        chosen = choice.statements
        is_cut = any(s not in chosen for s in self.last) or bool(self.renewed.lines)
        hoisted = [s for s in self.definitions if is_cut or s.cell is not self.failing]
        if any(s not in chosen for s in self.last):  # its objects keep the classes that they have
            chosen = [s for s in chosen if not (s.is_definition and s.ran)]
        chosen = [s for s in chosen if s not in hoisted]
        builders = [s for s in chosen if s.ran and not s.is_definition and s.builds]
        anew = sorted({name for statement in builders for name in statement.builds})
        saves, loads = self._carrying(anew) if carry else ([], [])
        setup = [s for s in chosen if s in builders or (s.ran and (s.sets_up | s.handed) & {*anew})]
        after = {setup[-1]: loads} if loads else {}

        pieces = list(self.reload)
        pieces += self._pieces(hoisted, {})
        if self.renewed.lines:
            note = f"Give {_listed(self.renewed.roots)} the new code. Nothing is built anew."
            pieces.append(Piece("\n".join(self.renewed.lines), note))
        if lines := self._live_lines(chosen):
            pieces.append(Piece("\n".join(lines), "Make the change to what exists already."))
        if saves:
            note = f"Keep the state of {_listed(anew)}, to load it once built anew."
            pieces.append(Piece("\n".join(saves), note))
        pieces += self._pieces(chosen, after)

        unfinished = (s for s in chosen if not s.ran and not s.is_definition)
        lost = {name for s in unfinished for name in s.builds - s.usage.reads}
        lost |= set() if carry else set(anew)
        work = itertools.groupby((s for s in chosen if not s.is_definition), lambda s: s.cell)
        return Route(
            tuple(pieces),
            tuple(sorted({*anew, *lost})),
            _losses(sorted(lost), sorted(choice.restarted - set(anew))),
            tuple((cell.number, len(list(group))) for cell, group in work),
        )

    def _live_lines(self, chosen: list[Statement]) -> list[str]:
        """Without those for a function's own variables, or for one that the steps bind anyway."""
        reads = syntax.reads_before_binding([node for s in chosen for node in s.nodes])
        reads |= {name for s in chosen for name in s.usage.reads - s.binds} - {
            name for s in chosen for name in s.binds
        }
        found, known = [], {*self.live.namespace, *dir(builtins)}
        for line in self.candidate.live:
            tree = ast.parse(line)
            is_known = syntax.reads_before_binding(tree.body) <= known
            is_moot = isinstance(tree.body[0], ast.Assign) and _bound_by(line) - reads
            if is_known and not is_moot:
                found.append(line)
                known |= syntax.bound_by(tree)
        return found

    def _carrying(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The lines that save the state of some variables, and those that load it."""
        held: dict[int, Name] = {}
        for part in (part for name in names for part in self.live.trained(name)):
            is_weight = part.is_a(torch.Tensor) and self.live.path_of(part.value) != part.path
            if not is_weight:  # a model's, which comes with its model
                held.setdefault(id(part.value), part)
        saved = self.live.unused_name("_saved")
        saves, loads = [f"{saved} = {{}}"] * bool(held), []
        for part in held.values():
            slot = f"{saved}[{part.path!r}]"
            if part.is_a(torch.Tensor):
                saves.append(f"{slot} = {part.path}.detach()")
                loads.append(f"{part.path}.detach().copy_({slot})")
            else:
                saves.append(f"{slot} = {part.path}.state_dict()")
                loads.append(f"{part.path}.load_state_dict({slot})")
        return saves, loads

    def _pieces(
        self, statements: list[Statement], after: dict[Statement, list[str]]
    ) -> Iterator[Piece]:
        for cell, group in itertools.groupby(statements, lambda statement: statement.cell):
            some, unit = list(group), self.units[cell]
            count = sum(len(statement.nodes) for statement in some)
            is_whole = count == len(unit.tree.body if unit.tree else ()) and not after.keys() & some
            lines = (line for s in some for line in (s.text, *after.get(s, ())))
            source = (unit.text if is_whole else "\n".join(lines)).strip("\n")
            name = f"cell {cell.number} (`{first_line(cell.unit)}`)"
            repaired = ", repaired" if any(s.edited for s in some) else ""
            if is_whole:
                note = f"Run {name}{repaired}."
            elif all(statement.is_definition for statement in some):
                defined = _listed([name for statement in some for name in statement.binds])
                note = f"Define {defined} again{repaired}, from {name}."
            else:
                note = f"Run the part of {name} that is needed{repaired}."
            yield Piece(source, note, cell, is_whole)


def _bound_by(code: str) -> set[str]:
    return syntax.bound_by(ast.parse(code))


def _always_binds(statement: Statement) -> set[str]:
    return set() if isinstance(statement.nodes[0], (ast.If, ast.Try)) else statement.binds


def _listed(names: Sequence[str] | dict[str, None]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _and_hand_over(renewed: renewal.Renewal, what: str) -> str:
    return f", and give {_listed(renewed.roots)} {what}." if renewed.roots else "."


def _losses(rebuilt: list[str], restarted: list[str]) -> str:
    sentences = []
    if rebuilt:
        sentences.append(f"The steps build {_listed(rebuilt)} anew: the training so far is lost.")
    if restarted:
        sentences.append(f"The steps start {_listed(restarted)} again from the first value.")
    return " ".join(sentences)
